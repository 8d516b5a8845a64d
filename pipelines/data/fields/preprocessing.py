"""The last step from an input's arrays to what a model reads, which runs on the device."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from .values import (
    Indexable,
    Misfit,
    View,
    blocks,
    channels_last,
    device_type,
    evenly_spaced,
    first_non_finite_row,
    shapes_text,
)

if TYPE_CHECKING:
    import jax

_MEASURED_EXAMPLES, _SAMPLED_FOR_GAPS = 10_000, 256
_SORTED_VALUES = 2**22
Moments = tuple[float, ...]
Kind = Literal["image", "features", "tokens"]


@dataclass(frozen=True)
class Wish:
    """What the user's settings and any pretrained weights ask of one input. None asks nothing."""

    kind: Kind | None = None
    image_size: tuple[int, int] | None = None
    mean: Moments | None = None
    std: Moments | None = None
    is_robust: bool = False  # whether features are measured by their quartiles
    channels: int | None = None  # to which images are brought, if they have an `image_size`
    text_length: int | None = None
    like: object = None  # the field that the weights were trained with, which may be of any kind
    is_final: bool = False  # whether those weights are used as they are, and not trained further


@dataclass(frozen=True)
class Preprocessing:
    """The scaling, resizing and standardising of one array."""

    stored_shape: tuple[int, ...]  # of one example
    input_shape: tuple[int, ...]  # after resizing
    max_value: float = 1.0
    mean: Moments = (0.0,)  # one value, or one for each channel or feature
    std: Moments = (1.0,)
    kind: Kind = "image"
    dtype: str = "float32"  # the type in which new examples are given
    bounds: tuple[Moments, Moments] | None = None  # the least and the greatest of each feature
    takes_nan: bool = False  # whether the model was given such gaps in training

    @classmethod
    def of_ids(cls, counts: tuple[int, ...], length: int) -> "Preprocessing":
        """Returns the preprocessing that passes a row of ids on. `counts` has one, or one each."""
        bounds = (0,) * len(counts), tuple(count - 1 for count in counts)
        return cls((length,), (length,), kind="tokens", dtype="int32", bounds=bounds)

    def __call__(self, stored: "jax.Array") -> "jax.Array":
        """Maps [batch, *stored_shape] to [batch, *input_shape]: float32, or unchanged tokens."""
        import jax
        import jax.numpy as jnp

        if self.kind == "tokens":
            return stored
        x = stored.astype(jnp.float32) / self.max_value
        x = jnp.clip(x, *np.array(self.bounds, np.float32)) if self.bounds else x
        x = x.reshape(x.shape + (1,) * (1 + len(self.input_shape) - x.ndim))
        # Resizing the channel axis repeats grey for a colour model, or blends colours into grey.
        x = jax.image.resize(x, (len(x), *self.input_shape), "bilinear")
        return (x - self.along_features(self.mean)) / self.along_features(self.std)

    def undone(self, inputs: "jax.Array") -> "jax.Array":
        """Returns preprocessed inputs on the scale of stored ones, though still resized."""
        if self.kind == "tokens":
            return inputs.astype(self.dtype)
        mean, std = map(self.along_features, (self.mean, self.std))
        return (inputs * std + mean) * self.max_value

    def along_features(self, moments: Moments) -> np.ndarray:
        """Returns the moments in a shape that broadcasts against a batch."""
        values = np.array(moments, np.float32)
        return values[:, None] if _ends_in_one_channel(self.input_shape, self.kind) else values

    def describe(self) -> str:
        """Returns a phrase that tells the user how the array is treated."""
        if self.kind == "tokens":
            return f"passed on unchanged, as {self.dtype}"
        if self.kind == "image" and len(self.input_shape) > 1:
            each = "one mean" if len(self.mean) == 1 else "a mean for each channel"
            return f"images, standardised with {each}"
        each = "one mean" if len(self.mean) == 1 else f"a mean for each of {len(self.mean):,}"
        return f"features, standardised with {each}"

    def fit(self, values: Indexable, rows: np.ndarray, wish: Wish) -> "Preprocessing":
        """Returns the preprocessing that is wished for. Moments that are not given are measured."""
        kind, shape = wish.kind or self.kind, self.stored_shape
        if kind == "tokens":
            return self._passing_on(values, rows, wish)
        if wish.image_size:
            if len(shape) not in (2, 3):
                raise Misfit(
                    f"dataset.image_size needs images, and an example is {shapes_text(shape)}. "
                    "Unset it."
                )
            channels = (wish.channels,) if wish.channels else shape[2:]
            kind, shape = "image", (*wish.image_size, *channels)
        if _ends_in_one_channel(shape, kind):
            count = shape[-2]
        else:
            count = 1 if kind == "image" and len(shape) == 2 else math.prod(shape[-1:])
        mean, std = wish.mean, wish.std
        for key, given in ("mean", mean), ("std", std):
            if given is not None and len(given) not in (1, count):
                what = "channels" if kind == "image" else "features"
                raise Misfit(
                    f"dataset.{key} has {len(given)} values for {count} {what}. "
                    "Give one, or one for each."
                )
        if mean is None or std is None:
            measure = _quartiles if wish.is_robust and kind == "features" else _moments
            measured_mean, measured_std = measure(values, rows, count, self.max_value)
            mean, std = mean or measured_mean, std or measured_std
        return Preprocessing(self.stored_shape, shape, self.max_value, mean, std, kind)

    def _passing_on(self, values: Indexable, rows: np.ndarray, wish: Wish) -> "Preprocessing":
        for key in (x for x in ("image_size", "mean", "std") if getattr(wish, x)):
            raise Misfit(
                f"dataset.{key} does not apply to inputs that are passed on unchanged. Unset it."
            )
        sample = evenly_spaced(rows, _SAMPLED_FOR_GAPS)
        has_nan = values.dtype.kind == "f" and bool(np.isnan(values[sample]).any())
        return replace(self, kind="tokens", dtype=device_type(values.dtype).name, takes_nan=has_nan)

    def conformed(self, given: object) -> np.ndarray:
        """Returns new examples as [examples, *stored_shape], and refuses any that do not fit.

        An example may also come flat, with other axes of length 1, or with its channels first.
        """
        wanted = self.stored_shape
        try:
            values = np.asarray(given)
            values = np.array(values.tolist()) if values.dtype == object else values
        except ValueError:
            raise Misfit("The examples differ in shape. Give them one, or give files.") from None
        if not values.ndim or values.dtype.kind not in "buif":
            raise Misfit(f"The model reads numbers of {shapes_text(wanted)} for each example.")
        values = values if values.shape[1:] == wanted else channels_last(values)
        sides, found = _squeezed(wanted), values.shape[1:]
        if values.size and _squeezed(found) not in (sides, (math.prod(wanted),)):
            if values.shape in (wanted, sides):
                raise Misfit("The input is one example, and a batch is needed. Give [example].")
            raise Misfit(
                f"Each example has {shapes_text(found)} values, "
                f"and the model reads {shapes_text(wanted)}."
            )
        values = values.reshape(-1, *wanted)
        checked = View(values, lambda x: np.where(np.isnan(x), 0, x)) if self.takes_nan else values
        if (row := first_non_finite_row(checked)) is not None:
            raise Misfit(f"Row {row + 1} is NaN or infinite. Correct it.")
        if self.kind != "tokens":
            return values
        with np.errstate(invalid="ignore"):
            converted = values.astype(self.dtype)
        if converted.dtype.kind != "f" and (converted != values).any():
            raise Misfit(f"An example has values that are not {self.dtype}, which the model reads.")
        low, high = self.bounds or (-np.inf, np.inf)
        if len(strays := converted[(converted < low) | (converted > high)]):
            raise Misfit(f"An example has the id {strays[0]}, which the model does not know.")
        return converted


Inputs = Preprocessing | dict[str, Preprocessing]  # for a lone array, or for each array of a dict


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(side for side in shape if side != 1)


def _ends_in_one_channel(shape: tuple[int, ...], kind: Kind) -> bool:
    """Returns whether an example is [time, features, 1], as the array readers give a sequence."""
    return kind == "features" and len(shape) == 3 and shape[2] == 1


def _moments(
    inputs: Indexable, rows: np.ndarray, columns: int, max_value: float
) -> tuple[Moments, Moments]:
    """Returns each column's mean and standard deviation, measured on evenly spaced examples."""
    rows = evenly_spaced(rows, _MEASURED_EXAMPLES)
    origin = inputs[rows[:1]].reshape(-1, columns)[0].astype(np.float64)  # keeps the sums small
    count, total, squares = 0, np.zeros(columns), np.zeros(columns)
    for block in blocks(inputs, rows):
        values = inputs[block].reshape(-1, columns) - origin
        count += len(values)
        total += values.sum(axis=0)
        squares += np.einsum("nc,nc->c", values, values)
    mean = (origin + total / count) / max_value
    std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)) / max_value
    std[std == 0] = 1
    # Rounded, so that the order of summation on another machine cannot change the moments.
    return tuple(mean.astype(np.float32).tolist()), tuple(std.astype(np.float32).tolist())


def _quartiles(
    inputs: Indexable, rows: np.ndarray, columns: int, max_value: float
) -> tuple[Moments, Moments]:
    """Returns each column's median and interquartile range, which no outlier can move far.

    A column that mostly has one value gets the median distance of its other values instead.
    """
    most = min(_MEASURED_EXAMPLES, max(1, _SORTED_VALUES // math.prod(inputs.shape[1:])))
    values = inputs[evenly_spaced(rows, most)].reshape(-1, columns) / np.float64(max_value)
    low, median, high = np.quantile(values, (0.25, 0.5, 0.75), axis=0)
    spread = high - low
    for column in np.flatnonzero(spread == 0):
        distances = np.abs(values[:, column] - median[column])
        spread[column] = np.median(distances[distances > 0]) if distances.any() else 1
    return tuple(median.astype(np.float32).tolist()), tuple(spread.astype(np.float32).tolist())
