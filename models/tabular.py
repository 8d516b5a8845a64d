"""A small ensemble of perceptrons for tables, after TabM (Gorishniy and others, 2025).

The members share their kernels, and differ in their input scales, biases and heads. Their
activations lie side by side, as [batch, members × width], so each layer is one matrix product.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.models.columns import embedding_for, require_plain
from ropeway.models.layers import Shapes, by_name, dropout_layer
from ropeway.ranges import Count, Fraction

_kernel_init = nnx.initializers.lecun_normal()


class Branching(nnx.Module):
    """The first layer, which gives each member its own random scaling of the inputs."""

    def __init__(self, inputs: int, width: int, members: int, *, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(_kernel_init(rngs.params(), (inputs, width)))
        self.scale = nnx.Param(jax.random.normal(rngs.params(), (inputs, members, 1)))

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, inputs] -> [batch, members × width]"""
        kernels = self.scale[...] * self.kernel[...][:, None]  # [inputs, members, width]
        return x @ kernels.reshape(len(kernels), -1)


class Shared(nnx.Module):
    """A dense layer without a bias, through which each member passes alone."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(_kernel_init(rngs.params(), (width, width)))

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, members × width] -> the same"""
        kernel = self.kernel[...]
        return (x.reshape(-1, len(kernel)) @ kernel).reshape(x.shape)


class Block(nnx.Module):
    """A dense layer, each member's own bias, a ReLU and dropout."""

    def __init__(
        self, dense: Branching | Shared, size: int, rate: float, *, rngs: nnx.Rngs
    ) -> None:
        self.dense = dense
        self.dropout = dropout_layer(rate, rngs)
        self.bias = nnx.Param(jnp.zeros(size))

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, inputs] -> [batch, members × width]"""
        return self.dropout(nnx.relu(self.dense(x) + self.bias[...]))


class Heads(nnx.Module):
    """A linear layer for each member."""

    def __init__(self, width: int, outputs: int, members: int, *, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.lecun_normal(batch_axis=0)
        self.kernel = nnx.Param(init(rngs.params(), (members, width, outputs)))
        self.bias = nnx.Param(jnp.zeros((members, outputs)))

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, members × width] -> [batch, members, outputs]"""
        kernel = self.kernel[...]
        members, width, outputs = kernel.shape
        if members * outputs > width:
            y = jnp.einsum("bmw,mwo->bmo", x.reshape(len(x), members, width), kernel)
        else:  # one block-diagonal product is quicker than several thin ones
            blocks = kernel[:, :, None] * np.eye(members, dtype=kernel.dtype)[:, None, :, None]
            y = (x @ blocks.reshape(members * width, -1)).reshape(len(x), members, outputs)
        return y + self.bias[...]


class Tabular(nnx.Module):
    """Embeds a table's columns, and averages the outputs of several perceptrons."""

    is_ensemble = True

    def __init__(
        self,
        input_shape: tuple[int, ...] | Shapes,
        num_outputs: int,
        *,
        members: Count,
        layers: Count,
        width: Count,
        dropout: Fraction,
        rngs: nnx.Rngs,
        category_counts: tuple[int, ...] = (),
        amount_positions: tuple[int, ...] | None = None,
    ) -> None:
        shapes = by_name(input_shape, "features")
        require_plain("tabular", shapes, category_counts)
        embeddings = {
            name: embedding_for(name, shape, category_counts, amount_positions, rngs)
            for name, shape in shapes.items()
        }
        self.embed = nnx.Dict(embeddings)
        joined = sum(embedding.width for embedding in embeddings.values())
        denses: list[Branching | Shared] = [Branching(joined, width, members, rngs=rngs)]
        denses += [Shared(width, rngs=rngs) for _ in range(layers - 1)]
        self.blocks = nnx.List(Block(x, members * width, dropout, rngs=rngs) for x in denses)
        self.head = Heads(width, num_outputs, members, rngs=rngs)

    def __call__(
        self, inputs: jax.Array | Mapping[str, jax.Array], *, by_member: bool = False
    ) -> jax.Array:
        """[batch, ...] -> [batch, outputs], or `by_member` [batch, members, outputs]"""
        named = by_name(inputs, "features")
        x = jnp.hstack([self.embed[name](named[name]) for name in sorted(self.embed)])
        for block in self.blocks:
            x = block(x)  # [batch, members × width]
        outputs = self.head(x)  # [batch, members, outputs]
        return outputs if by_member else outputs.mean(axis=1)
