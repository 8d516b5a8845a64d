"""The two calls that generation makes of a language model: `empty_cache` and `next_logits`.

A `structure` is the NNX module with shapes in place of its arrays, and `window` is the number of
tokens in a training example.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.target import Tree
from ropeway.models.protocols import KeepsCache
from ropeway.pipelines.data.fields.sampling import CHUNK, Decoder
from ropeway.pipelines.tasks.task import BoundModel


def context_of(structure: Any, window: int) -> int:
    """Returns the most tokens that a model reads: its own `context`, or else the `window`."""
    return getattr(structure, "context", window) if isinstance(structure, KeepsCache) else window


def capacity_for(structure: Any, window: int, longest: int) -> int:
    """Returns the cache size for a text of `longest` tokens, up to the model's context."""
    context = context_of(structure, window)
    rounded = max(CHUNK, 1 << (longest - 1).bit_length())  # so that few sizes are compiled
    return min(context, rounded) if isinstance(structure, KeepsCache) else context


def decoder_of(model: BoundModel, window: int, longest: int, rows: int = 1) -> Decoder:
    """Returns a decoder for `rows` texts of up to `longest` tokens."""
    capacity = capacity_for(model.structure, window, longest)
    empty = partial(empty_cache, model.structure, capacity, rows)
    return Decoder(capacity, empty, partial(model, next_logits), rows)


def empty_cache(structure: Any, capacity: int, rows: int = 1) -> Tree:
    """Returns the number of tokens that have been read (0), and the model's own cache."""
    if isinstance(structure, KeepsCache):
        shapes = jax.eval_shape(lambda: structure.empty_cache(rows, capacity))
        return np.int32(0), jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return np.int32(0), np.zeros((rows, capacity), np.int32)


def next_logits(model: Any, tokens: jax.Array, cache: Tree) -> tuple[jax.Array, Tree]:
    """Reads `tokens` [rows, n], and returns the next logits [rows, vocabulary] and the new cache.

    For a model without `extend`, the cache holds the tokens themselves, and the model reads all of
    them again.
    """
    start, contents = cache
    end = start + jnp.asarray(tokens.shape[1], np.int32)
    if isinstance(model, KeepsCache):
        logits, contents = model.extend(tokens, start, contents)
        return logits, (end, contents)
    contents = jax.lax.dynamic_update_slice_in_dim(contents, tokens, start, axis=1)
    return model(contents)[:, end - 1], (end, contents)
