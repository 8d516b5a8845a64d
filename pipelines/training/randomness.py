"""The random numbers of one batch, as one replica draws them for one microbatch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Tree

_EXAMPLE_STREAM = 2**31 - 1  # a stream number that none of the model's own streams has


@dataclass(frozen=True)
class Randomness:
    """The source of random numbers for one piece of a batch.

    The examples' keys and the dropout masks are the same however the batch is divided. The model's
    other random streams differ from piece to piece, so that no piece repeats another's numbers.
    """

    key: jax.Array = field(default_factory=lambda: jax.random.key(0))  # the same on all replicas
    replicas: Replicas = field(default_factory=lambda: Replicas(1))
    first_index: Tree = 0  # the index of the global batch's first example
    piece: Tree = None  # a number that differs between all pieces that share `key`

    def example_indices(self, rows: int) -> jax.Array:
        """Returns the indices [rows] of this piece's examples, counted from `first_index`."""
        return self.first_index + self.replicas.own_rows(jnp.arange(self.replicas.pieces * rows))

    def example_keys(self, rows: int) -> jax.Array:
        """Returns a random key for each of this piece's examples, [rows]."""
        key = jax.random.fold_in(self.key, _EXAMPLE_STREAM)
        return jax.vmap(lambda index: jax.random.fold_in(key, index))(self.example_indices(rows))

    def stream(self, number: int, shape: tuple[int, ...], *, is_for_dropout: bool) -> jax.Array:
        """Returns the initial keys of one of the model's random streams.

        They are derived for each pass, so the state and the checkpoints hold no keys.
        """
        key = jax.random.fold_in(self.key, number)
        if self.piece is not None and not is_for_dropout:
            key = jax.random.fold_in(key, self.piece)
        return jax.random.split(key, shape)

    def dropout(
        self, layer: Callable[..., jax.Array], inputs: jax.Array, **options: Any
    ) -> jax.Array:
        """Draws the global batch's mask, and applies this piece's rows to `inputs` [rows, ...]."""
        ones = jnp.ones((self.replicas.pieces * len(inputs), *inputs.shape[1:]))
        return inputs * self.replicas.own_rows(layer(ones, **options)).astype(inputs.dtype)
