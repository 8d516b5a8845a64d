"""From stored values to what a model reads. It runs on the device, and travels with the weights."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.conf.schema import DatasetConfig
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.source import Fit, blocks
from ropeway.pipelines.data.splits import Dataset, Split

_MEASURED_EXAMPLES = 10_000


@dataclass(frozen=True)
class Preprocessing:
    stored_shape: tuple[int, ...]  # of one example
    input_shape: tuple[int, ...]  # after resizing
    max_value: float
    mean: tuple[float, ...]  # one value, or one for each entry of the last axis
    std: tuple[float, ...]
    fit: Fit = "pad"  # how a new image file gets to `stored_shape`
    columns: tuple[str, ...] = ()  # by which a new table is matched

    def __call__(self, stored: jax.Array) -> jax.Array:
        """[batch, *stored_shape] of any type -> [batch, *input_shape] float32"""
        x = stored.astype(jnp.float32) / self.max_value
        x = x.reshape(x.shape + (1,) * (1 + len(self.input_shape) - x.ndim))
        # Along the channels, this repeats grey for a colour model, and the reverse.
        x = jax.image.resize(x, (len(x), *self.input_shape), "bilinear")
        return (x - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)


def fit_preprocessing(
    config: DatasetConfig, dataset: Dataset, channels: int | None = None
) -> Preprocessing:
    """`channels` is for a model whose number of them is settled already."""
    shape = input_shape = dataset.example_shape
    if config.image_size:
        if len(shape) not in (2, 3):
            raise UserError(
                f"dataset.image_size needs images, and an example is {shape_text(shape)}. Unset it."
            )
        input_shape = (*config.image_size, *([channels] if channels else shape[2:]))
    channels = 1 if len(input_shape) == 2 else input_shape[-1]
    for name, values in ("mean", config.mean), ("std", config.std):
        if values is not None and len(values) not in (1, channels):
            raise UserError(
                f"dataset.{name} has {len(values)} values for {channels} channels. "
                "Give one, or one for each."
            )
    max_value = dataset.source.max_value
    mean, std = config.mean, config.std
    if mean is None or std is None:
        measured_mean, measured_std = _moments(dataset.train, channels, max_value)
        mean, std = mean or measured_mean, std or measured_std
    return Preprocessing(
        shape, input_shape, max_value, mean, std, dataset.source.fit, dataset.source.columns
    )


def _moments(
    split: Split, channels: int, max_value: float
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, over evenly spaced examples."""
    rows = split.rows[:: -(-len(split) // _MEASURED_EXAMPLES)]
    inputs = split.examples.inputs
    origin = inputs[rows[:1]].reshape(-1, channels)[0].astype(np.float64)  # keeps the sums small
    count, total, squares = 0, np.zeros(channels), np.zeros(channels)
    for block in blocks(inputs, rows):
        values = inputs[block].reshape(-1, channels) - origin
        count += len(values)
        total += values.sum(axis=0)
        squares += np.einsum("nc,nc->c", values, values)
    mean = (origin + total / count) / max_value
    std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0)) / max_value
    std[std == 0] = 1
    # Rounded, so that the order of summation on another machine cannot change them.
    return tuple(mean.astype(np.float32).tolist()), tuple(std.astype(np.float32).tolist())
