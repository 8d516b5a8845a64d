"""The sizes that define how a window slides over NHWC images."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Pair = tuple[int, int]  # a number for the height, and one for the width


class Geometry(NamedTuple):
    """A convolution's or a pooling's sizes, in the order in which geometry.h reads them."""

    batch: int
    input: Pair
    inputs: int  # input channels
    output: Pair
    outputs: int  # output channels
    groups: int
    window: Pair
    strides: Pair
    dilation: Pair
    before: Pair  # the padding before and after each axis
    after: Pair
    bytes: int = 4  # of one value: 4 for float32, and 2 for bfloat16

    @classmethod
    def of(cls, x: Any, y: Any, padding: Any, **window: Any) -> "Geometry":
        before, after = zip(*padding, strict=True)
        sizes = x.shape[0], x.shape[1:3], x.shape[3], y.shape[1:3], y.shape[3]
        return cls(*sizes, **window, before=before, after=after)

    @property
    def is_usual(self) -> bool:
        """Whether no size is 0, no padding is negative, and no window lies wholly in padding."""
        spans = (np.array(self.window) - 1) * self.dilation + 1
        padding = np.array([self.before, self.after])
        return min(jax.tree.leaves(self[:5])) > 0 and ((padding >= 0) & (padding < spans)).all()

    @property
    def numbers(self) -> np.ndarray:
        """The fields as one int64 vector, which is how the C++ code receives them."""
        return np.array(jax.tree.leaves(self), np.int64)

    @property
    def dtype(self) -> Any:
        return jnp.bfloat16 if self.bytes == 2 else jnp.float32

    @property
    def x(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the input."""
        return jax.ShapeDtypeStruct((self.batch, *self.input, self.inputs), self.dtype)

    @property
    def y(self) -> jax.ShapeDtypeStruct:
        """The shape and type of the output."""
        return jax.ShapeDtypeStruct((self.batch, *self.output, self.outputs), self.dtype)
