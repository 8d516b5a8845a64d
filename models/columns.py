"""Embeddings of a table's plain columns: its numbers, and its columns with many categories."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.errors import UserError
from ropeway.models.layers import Shapes, embedding_init

_WIDTH, _BINS = 8, 64  # for one column
_ALL_WIDTHS, _ALL_BINS = 2048, 8192  # for all columns, so that thousands of them get less each
_ROWS_PER_BIN = 32
_LIMIT, _FAR = 3.0, 1e4  # what a softened number tends to, and from where on it is that
_NARROWEST_BIN = 1e-6
Array = TypeVar("Array", jax.Array, np.ndarray)


class Measured(nnx.Variable):
    """A value that is measured on the training split before the first step, and then stays."""


class Numbers(nnx.Module):
    """Each amount as a vector: a line, plus a piecewise-linear function that starts as zero.

    The pieces let a network draw the sharp steps that trees draw (Gorishniy and others, 2022).
    `amounts` are the positions of the amounts. Other features, such as one-hot ones, pass through.
    """

    def __init__(
        self, name: str, shape: tuple[int, ...], amounts: tuple[int, ...] | None, *, rngs: nnx.Rngs
    ) -> None:
        everything = range(math.prod(shape))
        self.input_name = name
        self.amounts = tuple(everything) if amounts is None else amounts
        self.others = tuple(sorted({*everything} - {*self.amounts}))
        count = len(self.amounts)
        width = min(_WIDTH, max(1, _ALL_WIDTHS // max(count, 1)))
        bins = min(_BINS, max(2, _ALL_BINS // max(count, 1)))
        self.width = count * width + len(self.others)
        if count:
            self.scale = nnx.Param(jax.random.normal(rngs.params(), (count, 1, width)) / width**0.5)
            self.bias = nnx.Param(jnp.zeros((count, 1, width)))
            self.kernel = nnx.Param(jnp.zeros((count, bins, width)))
            self.starts = Measured(jnp.zeros((count, 1, bins)))
            self.slopes = Measured(jnp.zeros((count, 1, bins)))

    def __call__(self, features: jax.Array) -> jax.Array:
        """[batch, ...] -> [batch, width]"""
        features = features.reshape(len(features), -1).astype(float)
        if not self.amounts:
            return features
        x = _softened(_rows(features.T, self.amounts))[..., None]  # [amounts, batch, 1]
        filled = jnp.clip((x - self.starts[...]) * self.slopes[...], 0, 1)  # [amounts, batch, bins]
        kernel = self.kernel[...]
        vectors = x * self.scale[...] + self.bias[...] + filled.astype(kernel.dtype) @ kernel
        vectors = vectors.transpose(1, 0, 2).reshape(len(features), -1)  # [batch, amounts × width]
        return jnp.hstack([vectors, _rows(features.T, self.others).T]) if self.others else vectors

    def measure(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the bins for some training rows. Those that a column does not need stay flat."""
        if not self.amounts:
            return {}
        starts, slopes = np.zeros((2, *self.starts.shape), np.float32)
        bins = min(starts.shape[-1], max(2, len(features) // _ROWS_PER_BIN))
        amounts = features.reshape(len(features), -1)[:, self.amounts].astype(np.float64)
        for index, column in enumerate(amounts.T):
            edges = _softened(_edges(column, bins))
            starts[index, 0, : len(edges) - 1] = edges[:-1]
            slopes[index, 0, : len(edges) - 1] = 1 / np.maximum(np.diff(edges), _NARROWEST_BIN)
        return {"starts": starts, "slopes": slopes}


class Categories(nnx.Module):
    """Each column with many categories as a short vector."""

    def __init__(self, counts: tuple[int, ...], *, rngs: nnx.Rngs) -> None:
        self.embed = nnx.List(
            nnx.Embed(count, _WIDTH, embedding_init=embedding_init, rngs=rngs) for count in counts
        )
        self.width = len(counts) * _WIDTH

    def __call__(self, codes: jax.Array) -> jax.Array:
        """[batch, columns] -> [batch, width]"""
        return jnp.hstack([embed(codes[:, index]) for index, embed in enumerate(self.embed)])


def embedding_for(
    name: str,
    shape: tuple[int, ...],
    category_counts: tuple[int, ...],
    amount_positions: tuple[int, ...] | None,
    rngs: nnx.Rngs,
) -> Numbers | Categories:
    """Returns the embedding for one of a model's inputs."""
    if name == "categories" and category_counts:
        return Categories(category_counts, rngs=rngs)
    return Numbers(name, shape, amount_positions, rngs=rngs)


def require_plain(
    model: str, shapes: Shapes, category_counts: tuple[int, ...], text_name: str | None = None
) -> None:
    """Refuses inputs other than a table's features, its embedded categories and the named text."""
    readable = {"features", "categories" if category_counts else None, text_name}
    if shapes.keys() - readable:
        raise UserError(
            f"model={model} reads one array or a table's plain columns, and the inputs are a dict "
            f"of {', '.join(shapes)}. Use model=mixed, or a model of your own."
        )


def _softened(x: Array) -> Array:
    """Draws outliers in and spares small values, as RealMLP does (Holzmüller and others, 2024)."""
    x = x.clip(-_FAR, _FAR)
    return x / (1 + (x / _LIMIT) ** 2) ** 0.5


def _edges(column: np.ndarray, bins: int) -> np.ndarray:
    """Returns quantiles for which the rows count half, and the distinct values the other half.

    By rows alone, a column that is mostly 0 would have hardly any edge among its other values.
    """
    values, counts = np.unique(column, return_counts=True)
    shares = np.cumsum(counts / len(column) + 1 / len(values)) / 2
    places = np.searchsorted(shares, np.linspace(0, 1, bins + 1))
    return values[np.unique(np.minimum(places, len(values) - 1))]


def _rows(x: jax.Array, positions: tuple[int, ...]) -> jax.Array:
    return x if len(positions) == len(x) else x[np.array(positions)]
