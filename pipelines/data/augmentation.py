"""Data augmentation: random transforms of training batches.

The transforms run on the host, for the global batch, and draw from the seed and the step. The
result is therefore the same on every device and for any number of replicas, and a user's own
transform may be any NumPy code. Those that only move pixels can also be `replayed` on a device,
with the host's draws, which gives the same bits.

A transform may overwrite the images that it is given, because allocating memory costs more than a
crop or a flip.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import RandomState

from ropeway.arguments import parameters_of
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.fields.values import map_fields, shapes_text
from ropeway.pipelines.data.source import Source
from ropeway.pipelines.data.splits import Batch, for_devices

_GEOMETRIC = ("crop", "flip", "rotate")
_WORD = 8  # bytes
_LEAST_BYTES = 2**14  # in smaller images, the several passes of `_mirror_by_words` do not pay off


@dataclass(frozen=True, eq=False)
class Augmentation:
    """The transforms that are applied to each training batch, in the order of these fields."""

    crop: int = 0
    flip: bool = False
    rotate: float = 0
    jitter: float = 0
    cutout: int = 0
    # The user's transforms, (inputs, random) -> inputs. A transform with a `labels` parameter is
    # also given the labels, and returns (inputs, labels).
    own: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    mixup: float = 0
    # Converts labels to a form that mixup can blend, such as one-hot rows.
    soft_labels: Callable[[np.ndarray], np.ndarray] = np.asarray
    outside: int = 0  # the label of a mask's pixels that come from beyond the image

    def __bool__(self) -> bool:
        return bool(self._built_in or self.own or self.mixup)

    @property
    def mixes_examples(self) -> bool:
        """Whether a transform may mix examples, in which case each host must read whole batches."""
        return bool(self.own or self.mixup)

    @property
    def gains_from_threads(self) -> bool:
        """Whether any transform gains from threads. The quick ones would only wait for the GIL."""
        return bool(self.rotate or self.jitter)

    @property
    def needing_the_host(self) -> list[str]:
        """The transforms that compute new values, which each device would round in its own way."""
        return [name for name in ("rotate", "jitter", "own", "mixup") if getattr(self, name)]

    def draws(self, random: RandomState, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        """Returns what a call would draw for images of this shape, if none needs the host."""
        draws = {
            "crop": lambda: _crop_corners(random, shape[0], self.crop),
            "flip": lambda: _flips(random, shape[0]),
            "cutout": lambda: _cutout_corners(random, shape, self.cutout),
        }
        return {name: for_devices(draws[name]()) for name in self._built_in}

    def replayed(self, example: Batch, draws: Mapping[str, jax.Array]) -> Batch:
        """Returns one example as a call would augment it with these `draws`, in pure JAX."""

        def moved(x: jax.Array, outside: int) -> jax.Array:
            if self.crop:
                edges = [(self.crop, self.crop)] * 2 + [(0, 0)] * (x.ndim - 2)
                corner = *draws["crop"], *[0] * (x.ndim - 2)
                padded = jnp.pad(x, edges, constant_values=outside)
                x = jax.lax.dynamic_slice(padded, corner, x.shape)
            return jnp.where(draws["flip"], x[:, ::-1], x) if self.flip else x

        image, mask = moved(example["inputs"], 0), example.get("labels")
        if self.cutout:
            offsets = jnp.moveaxis(jnp.indices(image.shape[:2]), 0, -1) - draws["cutout"]
            is_blank = ((offsets >= 0) & (offsets < self.cutout)).all(axis=-1, keepdims=True)
            image = jnp.where(is_blank, jnp.zeros_like(image), image)
        if (self.crop or self.flip) and mask is not None and mask.ndim > 1:
            example = example | {"labels": moved(mask.astype(_movable(mask.dtype)), self.outside)}
        return example | {"inputs": image}

    def check(self, source: Source) -> None:
        """Refuses transforms that do not suit this data."""
        shape = map_fields(lambda x: x.shape[1:], source.train.inputs)
        if self.mixup and isinstance(shape, dict):
            raise UserError("augment.mixup cannot blend a dict of inputs. Unset it.")
        if self.mixup and source.train.weights is not None:
            raise UserError("augment.mixup cannot blend rows that have weights. Unset it.")
        if not self._built_in:
            return
        if isinstance(shape, dict) or len(shape) != 3:
            raise UserError(
                f"augment.{next(iter(self._built_in))} needs images with a height, a width and "
                f"channels, and an example is {shapes_text(shape)}. Unset it."
            )
        if self.crop >= min(shape[:2]):
            raise UserError(
                f"augment.crop={self.crop} would shift images of {shape_text(shape)} out of "
                "sight. Lower it."
            )
        label_shape = () if source.train.labels is None else source.train.labels.shape[1:]
        geometric = [name for name in _GEOMETRIC if name in self._built_in]
        is_a_mask = label_shape[:2] == shape[:2] and len(label_shape) <= 3
        if geometric and len(label_shape) > 1 and not is_a_mask:
            raise UserError(
                f"augment.{geometric[0]} moves images of {shape_text(shape)}, and cannot move "
                f"labels of {shape_text(label_shape)} with them. Unset it."
            )

    def blind_to_labels(self) -> list[str]:
        """Returns the names of the user's own transforms that do not take the labels."""
        return [name for name in self.own if name not in self._taking_labels]

    def __call__(self, batch: Batch, random: RandomState) -> Batch:
        """Returns the augmented batch. The given batch may be overwritten."""
        inputs = batch["inputs"]
        labels: Any = batch.get("labels")
        if self._built_in:
            inputs = np.require(inputs, requirements=["WRITEABLE", "C_CONTIGUOUS"])
        for name, transform in self._built_in.items():
            if name in _GEOMETRIC and labels is not None and labels.ndim > 2:
                inputs, labels = self._transform_with_masks(name, inputs, labels, random)
            else:
                inputs = transform(inputs, random)
        for name, transform in self.own.items():
            before = map_fields(np.shape, inputs), np.shape(labels)
            if name in self._taking_labels:
                inputs, labels = transform(inputs, random, labels=labels)
            else:
                inputs = transform(inputs, random)
            if (after := (map_fields(np.shape, inputs), np.shape(labels))) != before:
                new_shape = shapes_text(after[0] if after[0] != before[0] else after[1])
                raise UserError(
                    f"augment.own.{name} changes the batch's shape to {new_shape}. It must keep it."
                )
        if self.mixup:
            weight = np.float32(random.beta(self.mixup, self.mixup))
            partners = random.permutation(len(inputs))
            inputs, labels = (
                weight * x + (1 - weight) * x[partners]
                for x in (inputs.astype(np.float32), self.soft_labels(labels).astype(np.float32))
            )
        augmented = batch | {"inputs": map_fields(lambda x: for_devices(np.asarray(x)), inputs)}
        return augmented | ({} if labels is None else {"labels": for_devices(labels)})

    @cached_property
    def _built_in(self) -> dict[str, Callable[..., np.ndarray]]:
        transforms: dict[str, Callable[..., np.ndarray]] = {
            "crop": partial(crop, padding=self.crop),
            "flip": flip,
            "rotate": partial(rotate, degrees=self.rotate),
            "jitter": partial(jitter, strength=self.jitter),
            "cutout": partial(cutout, side=self.cutout),
        }
        return {name: transform for name, transform in transforms.items() if getattr(self, name)}

    @cached_property
    def _taking_labels(self) -> set[str]:
        return {k for k, x in self.own.items() if "labels" in parameters_of(x)}

    def _transform_with_masks(
        self, name: str, images: np.ndarray, masks: np.ndarray, random: RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """Transforms images and masks with the same random draws, without interpolating masks."""
        transform, state = self._built_in[name], random.get_state()
        images = transform(images, random)
        random.set_state(state)
        # Each transform fills with 0, which this shift turns into `outside`.
        dtype = _movable(masks.dtype)
        shifted: np.ndarray = masks.astype(dtype, order="C").reshape(*masks.shape[:3], -1)
        shifted -= self.outside
        moved = transform(shifted, random, **({"order": 0} if name == "rotate" else {}))
        return images, (moved.astype(dtype) + self.outside).reshape(masks.shape)


def _movable(dtype: np.dtype) -> type:
    """Returns the type in which a mask is moved, which holds any label for what lies outside."""
    return np.float32 if dtype.kind == "f" else np.int32


class RandomForRows:
    """A stand-in for `RandomState` that draws for a whole batch and returns only some rows.

    An example thus gets the same draws however the batch is divided among hosts and threads.
    """

    def __init__(self, random: RandomState, rows: np.ndarray, batch_size: int) -> None:
        def for_rows(draw: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
            return lambda low, high, size: draw(low, high, (batch_size, *np.ravel(size)[1:]))[rows]

        self.randint, self.uniform = for_rows(random.randint), for_rows(random.uniform)
        self.get_state, self.set_state = random.get_state, random.set_state


def crop(images: np.ndarray, random: RandomState, padding: int) -> np.ndarray:
    """Shifts each image at random by up to `padding` pixels, and fills the gap with zeros."""
    height, width, channels = images.shape[1:]
    padded = np.zeros((height + 2 * padding, width + 2 * padding, channels), images.dtype)
    middle = padded[padding:, padding:][:height, :width]
    corners = _crop_corners(random, len(images), padding)
    for image, (top, left) in zip(images, corners.tolist(), strict=True):
        middle[...] = image
        image[...] = padded[top : top + height, left : left + width]
    return images


def flip(images: np.ndarray, random: RandomState) -> np.ndarray:
    """Mirrors each image left to right, with a probability of one half."""
    # NumPy's own `x[:, ::-1]` would copy an image one short pixel at a time.
    height, width, channels = images.shape[1:]
    is_rgb = images.dtype == np.uint8 and channels == 3
    suits_words = is_rgb and height * width * channels >= _LEAST_BYTES and width % _WORD == 0
    mirror = _mirror_by_words(height, width) if suits_words else _mirror_by_channels
    for index in np.flatnonzero(_flips(random, len(images))):
        mirror(images[index])
    return images


def rotate(images: np.ndarray, random: RandomState, degrees: float, order: int = 1) -> np.ndarray:
    """Rotates each image about its centre by a random angle within ± `degrees`.

    `order` is the order of the interpolation: 0 takes the nearest pixel.
    """
    from scipy import ndimage

    turn = partial(
        ndimage.rotate, reshape=False, order=order, mode="grid-constant", output=np.float32
    )
    angles = random.uniform(-degrees, degrees, len(images))
    return np.stack(list(map(turn, images.astype(np.float32), angles)))


def jitter(images: np.ndarray, random: RandomState, strength: float) -> np.ndarray:
    """Scales each image's saturation, contrast and brightness by factors within 1 ± strength."""
    factors = random.uniform(1 - strength, 1 + strength, (len(images), 3, 1, 1, 1))
    saturation, contrast, brightness = factors.astype(np.float32).swapaxes(0, 1)
    x = images.astype(np.float32)
    grey = x.mean(axis=3, keepdims=True)
    mean = grey.mean(axis=(1, 2), keepdims=True)
    x = brightness * (mean + contrast * (grey + saturation * (x - grey) - mean))
    return x.clip(0, 255).round().astype(np.uint8) if images.dtype == np.uint8 else x


def cutout(images: np.ndarray, random: RandomState, side: int) -> np.ndarray:
    """Sets a square of each image to zero, centred on a random pixel."""
    corners = _cutout_corners(random, images.shape, side)
    for image, (top, left) in zip(images, corners, strict=True):
        image[max(top, 0) : top + side, max(left, 0) : left + side] = 0
    return images


def _crop_corners(random: RandomState, count: int, padding: int) -> np.ndarray:
    return padding - random.randint(-padding, padding + 1, (count, 2))


def _flips(random: RandomState, count: int) -> np.ndarray:
    return random.uniform(0, 1, count) < 0.5


def _cutout_corners(random: RandomState, shape: tuple[int, ...], side: int) -> np.ndarray:
    return random.randint(0, shape[1:3], (shape[0], 2)) - side // 2


def _mirror_by_channels(image: np.ndarray) -> None:
    for channel in range(image.shape[2]):
        image[:, :, channel] = image[:, ::-1, channel]


def _mirror_by_words(height: int, width: int) -> Callable[[np.ndarray], None]:
    """Returns a mirror that reverses each row's bytes, 8 at a time, and then restores RGB order."""
    size, rows = height * width * 3, math.gcd(height, 16)
    blocks = -1, rows * width * 3  # so that the masks are small enough for the CPU's cache
    backwards = np.zeros(size + 2 * _WORD, np.uint8)
    words = backwards[_WORD:-_WORD].view("<u8").reshape(height, -1)
    # Reversed, a pixel is BGR: its red lies two bytes later than it should, and its blue earlier.
    colours = [backwards[_WORD + shift :][:size].reshape(blocks) for shift in (2, 0, -2)]
    masks = np.tile(255 * np.eye(3, dtype=np.uint8), rows * width)
    colour = np.empty_like(colours[0])

    def mirror(image: np.ndarray) -> None:
        flat = image.reshape(blocks, copy=False)
        words[...] = flat.reshape(height, -1).view(">u8")[:, ::-1]
        np.bitwise_and(colours[0], masks[0], flat)
        for values, mask in zip(colours[1:], masks[1:], strict=True):
            flat |= np.bitwise_and(values, mask, colour)

    return mirror
