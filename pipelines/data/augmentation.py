"""Random changes to training batches.

They are made on the host, for the global batch, from the seed and the step. So every device and
every number of replicas sees the same bits, and a user's own may be any NumPy code.
"""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import RandomState

from ropeway.conf.build import bind_function
from ropeway.conf.schema import AugmentConfig
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.source import Source
from ropeway.pipelines.data.splits import Batch

# Stored inputs [batch, ...] -> others of that shape, on the same scale, and always of one type
Change = Callable[[np.ndarray, RandomState], np.ndarray]


class Augmentation:
    def __init__(self, config: AugmentConfig, source: Source) -> None:
        self._mixup, self._classes = config.mixup, len(source.class_names)
        built_in: dict[str, Change] = {
            "crop": partial(crop, padding=config.crop),
            "flip": flip,
            "rotate": partial(rotate, degrees=config.rotate),
            "jitter": partial(jitter, strength=config.jitter),
            "cutout": partial(cutout, side=config.cutout),
        }
        chosen = {name: change for name, change in built_in.items() if getattr(config, name)}
        shape = source.train.inputs.shape[1:]
        if chosen and len(shape) != 3:
            raise UserError(
                f"augment.{next(iter(chosen))} needs images with a height, a width and channels, "
                f"and an example is {shape_text(shape)}. Unset it."
            )
        if config.crop and config.crop >= min(shape[:2]):
            raise UserError(
                f"augment.crop={config.crop} would shift images of {shape_text(shape)} out of "
                "sight. Lower it."
            )
        own = {
            f"own.{name}": bind_function(change, f"augment.own.{name}", "inputs", "random")
            for name, change in config.own.items()
        }
        self._changes = chosen | own
        self.mixes_examples = bool(own or self._mixup)  # or may: then a host reads whole batches

    def __bool__(self) -> bool:
        return bool(self._changes or self._mixup)

    def __call__(self, batch: Batch, random: RandomState) -> Batch:
        inputs, labels = batch["inputs"], batch["labels"]
        for name, change in self._changes.items():
            if (inputs := np.asarray(change(inputs, random))).shape != batch["inputs"].shape:
                raise UserError(
                    f"augment.{name} changes the batch's shape to {shape_text(inputs.shape)}. "
                    "It must keep it."
                )
        if self._mixup:
            targets = labels if labels.ndim == 2 else labels[:, None] == np.arange(self._classes)
            share = np.float32(random.beta(self._mixup, self._mixup))
            partners = random.permutation(len(inputs))
            inputs, labels = (
                share * x + (1 - share) * x[partners]
                for x in (inputs.astype(np.float32), targets.astype(np.float32))
            )
        return {
            "inputs": inputs.astype(np.float32) if inputs.dtype == np.float64 else inputs,
            "labels": labels,
        }


class RowsOf:
    """A `RandomState` for some rows of a batch. It draws for all, and gives these theirs."""

    def __init__(self, random: RandomState, rows: np.ndarray, batch_size: int) -> None:
        def for_rows(draw: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
            return lambda low, high, size: draw(low, high, (batch_size, *np.ravel(size)[1:]))[rows]

        self.randint, self.uniform = for_rows(random.randint), for_rows(random.uniform)


def crop(images: np.ndarray, random: RandomState, padding: int) -> np.ndarray:
    """A window of the same size from the image padded with zeros: a shift by up to `padding`."""
    height, width = images.shape[1:3]
    shifted = np.zeros_like(images)
    shifts = random.randint(-padding, padding + 1, (len(images), 2))
    for source, target, (down, right) in zip(images, shifted, shifts, strict=True):
        kept = source[max(-down, 0) : height - max(down, 0), max(-right, 0) : width - max(right, 0)]
        target[max(down, 0) :, max(right, 0) :][: len(kept), : kept.shape[1]] = kept
    return shifted


def flip(images: np.ndarray, random: RandomState) -> np.ndarray:
    mirrored, chosen = images.copy(), random.uniform(0, 1, len(images)) < 0.5
    for row, channel in itertools.product(np.flatnonzero(chosen), range(images.shape[3])):
        mirrored[row, :, :, channel] = images[row, :, ::-1, channel]  # NumPy is slow on short runs
    return mirrored


def rotate(images: np.ndarray, random: RandomState, degrees: float) -> np.ndarray:
    from scipy import ndimage

    turn = partial(ndimage.rotate, reshape=False, order=1, mode="grid-constant", output=np.float32)
    angles = random.uniform(-degrees, degrees, len(images))
    return np.stack(list(map(turn, images.astype(np.float32), angles)))


def jitter(images: np.ndarray, random: RandomState, strength: float) -> np.ndarray:
    """Saturation, contrast and brightness, each by a factor within 1 ± strength."""
    factors = random.uniform(1 - strength, 1 + strength, (len(images), 3, 1, 1, 1))
    saturation, contrast, brightness = factors.astype(np.float32).swapaxes(0, 1)
    x = images.astype(np.float32)
    grey = x.mean(axis=3, keepdims=True)
    mean = grey.mean(axis=(1, 2), keepdims=True)
    x = brightness * (mean + contrast * (grey + saturation * (x - grey) - mean))
    return x.clip(0, 255).round().astype(np.uint8) if images.dtype == np.uint8 else x


def cutout(images: np.ndarray, random: RandomState, side: int) -> np.ndarray:
    """Zeros over a square, whose centre is anywhere in the image."""
    holed = images.copy()
    corners = random.randint(0, images.shape[1:3], (len(images), 2)) - side // 2
    for image, (top, left) in zip(holed, corners, strict=True):
        image[max(top, 0) : top + side, max(left, 0) : left + side] = 0
    return holed
