"""The numbers that define a window's walk over NHWC images."""

from typing import Any, NamedTuple

import jax
import numpy as np

Pair = tuple[int, int]  # along the height and the width


class Geometry(NamedTuple):
    """A convolution's or a pooling's sizes, in the order in which geometry.h reads them."""

    batch: int
    input: Pair
    inputs: int  # channels
    output: Pair
    outputs: int
    groups: int
    window: Pair
    strides: Pair
    dilation: Pair
    before: Pair  # the padding
    after: Pair

    @classmethod
    def of(cls, x: Any, y: Any, padding: Any, **window: Any) -> "Geometry":
        before, after = zip(*padding, strict=True)
        sizes = x.shape[0], x.shape[1:3], x.shape[3], y.shape[1:3], y.shape[3]
        return cls(*sizes, **window, before=before, after=after)

    @property
    def is_usual(self) -> bool:
        """Whether nothing is empty or cut off, and no window lies wholly in the padding."""
        spans = (np.array(self.window) - 1) * self.dilation + 1
        padding = np.array([self.before, self.after])
        return min(jax.tree.leaves(self[:5])) > 0 and ((padding >= 0) & (padding < spans)).all()

    @property
    def numbers(self) -> np.ndarray:
        return np.array(jax.tree.leaves(self), np.int64)

    @property
    def x(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, *self.input, self.inputs), np.float32)

    @property
    def y(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, *self.output, self.outputs), np.float32)
