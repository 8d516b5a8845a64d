"""The random numbers of one batch, as one replica draws them for one microbatch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Tree

_EXAMPLES = 2**31 - 1  # folded into the key, apart from the numbers of the model's streams


@dataclass(frozen=True)
class Randomness:
    """Examples' keys and dropout masks are those of one device. Other streams never repeat."""

    key: jax.Array = field(default_factory=lambda: jax.random.key(0))  # the same on all replicas
    replicas: Replicas = field(default_factory=lambda: Replicas(1))
    first_place: Tree = 0  # of the global batch's first example
    piece: Tree = None  # tells this replica's microbatch from all others with the same key

    def places(self, rows: int) -> jax.Array:
        """Where this replica's examples stand in the global batch, [rows]."""
        return self.first_place + self.replicas.own_rows(jnp.arange(self.replicas.pieces * rows))

    def example_keys(self, rows: int) -> jax.Array:
        """A key for each of this replica's examples, [rows]."""
        key = jax.random.fold_in(self.key, _EXAMPLES)
        return jax.vmap(lambda place: jax.random.fold_in(key, place))(self.places(rows))

    def stream(self, number: int, shape: tuple[int, ...], *, is_for_dropout: bool) -> jax.Array:
        """The keys from which one of the model's streams starts. So they are never stored."""
        key = jax.random.fold_in(self.key, number)
        if self.piece is not None and not is_for_dropout:
            key = jax.random.fold_in(key, self.piece)
        return jax.random.split(key, shape)

    def dropout(
        self, layer: Callable[..., jax.Array], inputs: jax.Array, **options: Any
    ) -> jax.Array:
        """Draws the mask for the global batch, and applies this replica's rows of it."""
        ones = jnp.ones((self.replicas.pieces * len(inputs), *inputs.shape[1:]))
        return inputs * self.replicas.own_rows(layer(ones, **options)).astype(inputs.dtype)
