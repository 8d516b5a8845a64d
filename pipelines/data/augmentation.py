"""Random changes to training batches.

They are made on the host, for the global batch, from the seed and the step. So every device and
every number of replicas sees the same bits, and a user's own may be any NumPy code.

A change may overwrite the images that it is given, as new memory costs more than a crop or a flip.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.random import RandomState

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.mirror import mirror_for
from ropeway.pipelines.data.source import Source, map_fields
from ropeway.pipelines.data.splits import Batch, for_devices, shapes_text

_GEOMETRIC = ("crop", "flip", "rotate")


@dataclass(frozen=True, eq=False)
class Augmentation:
    """The changes that are made to each training batch, in the order of these fields."""

    crop: int = 0
    flip: bool = False
    rotate: float = 0
    jitter: float = 0
    cutout: int = 0
    # (inputs, random) -> inputs. One that names `labels` is given them, and returns the pair.
    own: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    mixup: float = 0
    soft_labels: Callable[[np.ndarray], np.ndarray] = np.asarray  # as mixup can blend them
    outside: int = 0  # the label of a mask's pixels that come from beyond the image

    def __bool__(self) -> bool:
        return bool(self._built_in or self.own or self.mixup)

    @property
    def mixes_examples(self) -> bool:
        """Whether it may, in which case each host has to read whole batches."""
        return bool(self.own or self.mixup)

    @property
    def gains_from_threads(self) -> bool:
        """The other changes are so quick that threads would only wait for Python's lock."""
        return bool(self.rotate or self.jitter)

    def check(self, source: Source) -> None:
        """Refuses changes that do not suit this data."""
        shape = map_fields(lambda x: x.shape[1:], source.train.inputs)
        if self.mixup and isinstance(shape, dict):
            raise UserError("augment.mixup cannot blend a dict of inputs. Unset it.")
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
        labels = () if source.train.labels is None else source.train.labels.shape[1:]
        moving = [name for name in _GEOMETRIC if name in self._built_in]
        if moving and len(labels) > 1 and (labels[:2] != shape[:2] or len(labels) > 3):
            raise UserError(
                f"augment.{moving[0]} moves images of {shape_text(shape)}, and cannot move labels "
                f"of {shape_text(labels)} with them. Unset it."
            )

    def blind_to_labels(self) -> list[str]:
        """The names of the user's own changes that are given the inputs alone."""
        return [name for name in self.own if name not in self._given_labels]

    def __call__(self, batch: Batch, random: RandomState) -> Batch:
        """The changed batch. The given one may be overwritten."""
        inputs = batch["inputs"]
        labels: Any = batch.get("labels")
        if self._built_in:
            inputs = np.require(inputs, requirements=["WRITEABLE", "C_CONTIGUOUS"])
        for name, change in self._built_in.items():
            if name in _GEOMETRIC and labels is not None and labels.ndim > 2:
                inputs, labels = self._moved_together(name, inputs, labels, random)
            else:
                inputs = change(inputs, random)
        for name, change in self.own.items():
            before = map_fields(np.shape, inputs), np.shape(labels)
            if name in self._given_labels:
                inputs, labels = change(inputs, random, labels=labels)
            else:
                inputs = change(inputs, random)
            if (after := (map_fields(np.shape, inputs), np.shape(labels))) != before:
                changed = shapes_text(after[0] if after[0] != before[0] else after[1])
                raise UserError(
                    f"augment.own.{name} changes the batch's shape to {changed}. It must keep it."
                )
        if self.mixup:
            share = np.float32(random.beta(self.mixup, self.mixup))
            partners = random.permutation(len(inputs))
            inputs, labels = (
                share * x + (1 - share) * x[partners]
                for x in (inputs.astype(np.float32), self.soft_labels(labels).astype(np.float32))
            )
        changed_batch = {"inputs": map_fields(lambda x: for_devices(np.asarray(x)), inputs)}
        return changed_batch | ({} if labels is None else {"labels": for_devices(labels)})

    @cached_property
    def _built_in(self) -> dict[str, Callable[..., np.ndarray]]:
        changes: dict[str, Callable[..., np.ndarray]] = {
            "crop": partial(crop, padding=self.crop),
            "flip": flip,
            "rotate": partial(rotate, degrees=self.rotate),
            "jitter": partial(jitter, strength=self.jitter),
            "cutout": partial(cutout, side=self.cutout),
        }
        return {name: change for name, change in changes.items() if getattr(self, name)}

    @cached_property
    def _given_labels(self) -> set[str]:
        return {k for k, x in self.own.items() if "labels" in inspect.signature(x).parameters}

    def _moved_together(
        self, name: str, images: np.ndarray, masks: np.ndarray, random: RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """The masks get the same draws as their images, and are never interpolated."""
        change, state = self._built_in[name], random.get_state()
        images = change(images, random)
        random.set_state(state)
        # Each change fills with 0, which this shift turns into `outside`.
        dtype = np.float32 if masks.dtype.kind == "f" else np.int32
        shifted = masks.astype(dtype, order="C").reshape(*masks.shape[:3], -1) - self.outside
        moved = change(shifted, random, **({"order": 0} if name == "rotate" else {}))
        return images, (moved.astype(dtype) + self.outside).reshape(masks.shape)


class RowsOf:
    """A `RandomState` for some rows of a batch, which draws for all and returns only theirs."""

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
    corners = padding - random.randint(-padding, padding + 1, (len(images), 2))
    for image, (top, left) in zip(images, corners.tolist(), strict=True):
        middle[...] = image
        image[...] = padded[top : top + height, left : left + width]
    return images


def flip(images: np.ndarray, random: RandomState) -> np.ndarray:
    """Mirrors each image left to right, with a probability of one half."""
    mirror = mirror_for(images.shape[1:], images.dtype)
    for index in np.flatnonzero(random.uniform(0, 1, len(images)) < 0.5):
        mirror(images[index])
    return images


def rotate(images: np.ndarray, random: RandomState, degrees: float, order: int = 1) -> np.ndarray:
    """Turns each image about its centre by a random angle within ± `degrees`.

    An `order` of 0 takes the nearest pixel.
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
    corners = random.randint(0, images.shape[1:3], (len(images), 2)) - side // 2
    for image, (top, left) in zip(images, corners, strict=True):
        image[max(top, 0) : top + side, max(left, 0) : left + side] = 0
    return images
