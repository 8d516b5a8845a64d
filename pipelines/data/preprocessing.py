"""Turning stored values into model inputs. This runs on the device, and is saved with weights."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.input_kinds import guess_input_kind
from ropeway.pipelines.data.source import Fit, Indexable, blocks, fields_of
from ropeway.pipelines.data.splits import Dataset, for_devices
from ropeway.pipelines.data.tables.encoding import Encoding
from ropeway.ranges import InputKind

_MEASURED_EXAMPLES = 10_000
Moments = tuple[float, ...]


@dataclass(frozen=True)
class Preprocessing:
    """The scaling, resizing and standardising of one array of inputs."""

    stored_shape: tuple[int, ...]  # of one example
    input_shape: tuple[int, ...]  # after resizing
    max_value: float = 1.0
    mean: Moments = (0.0,)  # one value, or one for each channel or feature
    std: Moments = (1.0,)
    fit: Fit = "pad"  # how a new image file is resized to `stored_shape`
    columns: tuple[str, ...] = ()  # the names by which a new table's columns are matched
    kind: InputKind = "image"
    dtype: str = "float32"  # the type in which new examples are given
    levels: tuple[float, float] | None = None  # the values of black and white in float images
    bounds: tuple[Moments, Moments] | None = None  # the least and the greatest of each feature

    def __call__(self, stored: jax.Array) -> jax.Array:
        """Maps [batch, *stored_shape] to [batch, *input_shape]: float32, or unchanged tokens."""
        if self.kind == "tokens":
            return stored
        x = stored.astype(jnp.float32) / self.max_value
        x = jnp.clip(x, *np.array(self.bounds, np.float32)) if self.bounds else x
        x = x.reshape(x.shape + (1,) * (1 + len(self.input_shape) - x.ndim))
        # Resizing the channel axis repeats grey for a colour model, or blends colours into grey.
        x = jax.image.resize(x, (len(x), *self.input_shape), "bilinear")
        return (x - self.along_features(self.mean)) / self.along_features(self.std)

    def along_features(self, moments: Moments) -> np.ndarray:
        """Returns the moments in a shape that broadcasts against a batch."""
        values = np.array(moments, np.float32)
        return values[:, None] if _ends_in_one_channel(self.input_shape, self.kind) else values

    def describe(self) -> str:
        """Returns a phrase that tells the user how the inputs are treated."""
        if self.kind == "tokens":
            return f"passed on unchanged, as {self.dtype}"
        if self.kind == "image" and len(self.input_shape) > 1:
            each = "one mean" if len(self.mean) == 1 else "a mean for each channel"
            return f"images, standardised with {each}"
        each = "one mean" if len(self.mean) == 1 else f"a mean for each of {len(self.mean):,}"
        return f"features, standardised with {each}"


Inputs = Preprocessing | dict[str, Preprocessing]  # for a lone array, or for each field of a dict


def preprocessed(preprocessing: Inputs, stored: Any) -> Any:
    """Returns what the model reads for a batch of stored inputs."""
    return jax.tree.map(lambda preprocess, x: preprocess(x), preprocessing, stored)


def stored_inputs(preprocessing: Inputs, batch_size: Any) -> Any:
    """Returns the shapes and types of a batch of new examples, whose size may be symbolic."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch_size, *x.stored_shape), x.dtype), preprocessing
    )


def fit_preprocessing(
    data: Dataset,
    *,
    normalize: bool = True,
    kind: InputKind | None = None,
    image_size: tuple[int, int] | None = None,
    channels: int | None = None,
    mean: Moments | None = None,
    std: Moments | None = None,
) -> Inputs:
    """Returns the preprocessing for a dataset.

    A `mean` or `std` that is not given is measured on the training split. `channels` is for a model
    that needs a certain number of channels.
    """
    source, inputs, rows = data.source, data.source.train.inputs, data.train.rows
    stated: dict[str, Any] = fields_of(source.input_kind)
    settings = {"image_size": image_size, "mean": mean, "std": std}
    if isinstance(inputs, dict):
        _refuse_settings(settings | {"input_kind": kind}, "a dict of inputs")
        kinds: dict[str, InputKind] = {
            name: stated.get(name) or ("features" if x.dtype.kind == "f" else "tokens")
            for name, x in inputs.items()
        }
        fields = {
            name: _fit_array(x, rows, kinds[name] if normalize else "tokens", source.max_value)
            for name, x in inputs.items()
        }
        fields = {name: _standardising_only_amounts(x, source.table) for name, x in fields.items()}
        return {name: _bounded(x, source.table) for name, x in fields.items()}

    shape = inputs.shape[1:]
    kind = (kind or stated["inputs"]) if normalize else "tokens"
    if kind == "tokens":
        _refuse_settings(settings, "inputs that are passed on unchanged")
    elif kind is None and len(shape) == 2 and not image_size:
        kind = guess_input_kind(inputs)
    elif kind is None:
        kind = "features" if len(shape) == 1 else "image"
    if image_size:
        if len(shape) not in (2, 3):
            raise UserError(
                f"dataset.image_size needs images, and an example is {shape_text(shape)}. Unset it."
            )
        kind, shape = "image", (*image_size, *([channels] if channels else shape[2:]))
    fitted = _fit_array(inputs, rows, kind, source.max_value, shape, mean, std)
    fitted = fitted if mean or std else _standardising_only_amounts(fitted, source.table)
    fitted = _bounded(fitted, source.table)
    return replace(fitted, fit=source.fit, columns=source.columns, levels=source.levels)


def _standardising_only_amounts(fitted: Preprocessing, table: Encoding | None) -> Preprocessing:
    """Exempts a table's 0/1 features: once standardised, a rare category's 1 would be huge."""
    if table is None or fitted.kind != "features":
        return fitted
    mean, std = np.where(table.are_amounts, [fitted.mean, fitted.std], [[0], [1]]).tolist()
    return replace(fitted, mean=tuple(mean), std=tuple(std))


def _bounded(fitted: Preprocessing, table: Encoding | None) -> Preprocessing:
    """Adds a table's bounds, so that they are part of every exported model too."""
    if table is None or fitted.kind != "features" or not any(table.bounds):
        return fitted
    most = float(np.finfo(np.float32).max)
    lows, highs = np.clip([x or (-most, most) for x in table.bounds], -most, most).T.tolist()
    return replace(fitted, bounds=(tuple(lows), tuple(highs)))


def _refuse_settings(settings: dict[str, Any], what: str) -> None:
    for name, value in settings.items():
        if value is not None:
            raise UserError(f"dataset.{name} does not apply to {what}. Unset it.")


def _fit_array(
    inputs: Indexable,
    rows: np.ndarray,
    kind: InputKind,
    max_value: float,
    input_shape: tuple[int, ...] | None = None,
    mean: Moments | None = None,
    std: Moments | None = None,
) -> Preprocessing:
    stored_shape = inputs.shape[1:]
    shape = input_shape or stored_shape
    if kind == "tokens":
        dtype = for_devices(np.zeros(0, inputs.dtype)).dtype.name
        return Preprocessing(stored_shape, shape, max_value, kind=kind, dtype=dtype)
    if _ends_in_one_channel(shape, kind):
        count = shape[-2]
    else:
        count = 1 if kind == "image" and len(shape) == 2 else math.prod(shape[-1:])
    for name, values in ("mean", mean), ("std", std):
        if values is not None and len(values) not in (1, count):
            what = "channels" if kind == "image" else "features"
            raise UserError(
                f"dataset.{name} has {len(values)} values for {count} {what}. "
                "Give one, or one for each."
            )
    if mean is None or std is None:
        measured_mean, measured_std = _moments(inputs, rows, count, max_value)
        mean, std = mean or measured_mean, std or measured_std
    return Preprocessing(stored_shape, shape, max_value, mean, std, kind=kind)


def _ends_in_one_channel(shape: tuple[int, ...], kind: InputKind) -> bool:
    """Returns whether an example is [time, features, 1], as the array readers give a sequence."""
    return kind == "features" and len(shape) == 3 and shape[2] == 1


def _moments(
    inputs: Indexable, rows: np.ndarray, columns: int, max_value: float
) -> tuple[Moments, Moments]:
    """Returns each column's mean and standard deviation, measured on evenly spaced examples."""
    rows = rows[:: -(-len(rows) // _MEASURED_EXAMPLES)]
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
