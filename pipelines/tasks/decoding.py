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
from ropeway.pipelines.data.fields.sampling import CHUNK, Decoder
from ropeway.pipelines.tasks.task import BoundModel


def context_of(structure: Any, window: int) -> int:
    """Returns the most tokens that a model reads: its own `context`, or else the `window`."""
    return getattr(structure, "context", window) if hasattr(structure, "extend") else window


def capacity_for(structure: Any, window: int, longest: int) -> int:
    """Returns the cache size for a text of `longest` tokens, up to the model's context."""
    context = context_of(structure, window)
    rounded = max(CHUNK, 1 << (longest - 1).bit_length())  # so that few sizes are compiled
    return min(context, rounded) if hasattr(structure, "extend") else context


def decoder_of(model: BoundModel, window: int, longest: int) -> Decoder:
    """Returns a decoder for texts of up to `longest` tokens."""
    capacity = capacity_for(model.structure, window, longest)
    empty = empty_cache(model.structure, capacity)  # copied for each use, as a call donates it
    return Decoder(capacity, lambda: jax.tree.map(np.copy, empty), partial(model, next_logits))


def empty_cache(structure: Any, capacity: int) -> Tree:
    """Returns the cache for one text: the number of tokens read (0), and the model's own cache."""
    if hasattr(structure, "extend"):
        shapes = jax.eval_shape(lambda: structure.empty_cache(1, capacity))
        return np.int32(0), jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return np.int32(0), np.zeros((1, capacity), np.int32)


def next_logits(model: Any, tokens: jax.Array, cache: Tree) -> tuple[jax.Array, Tree]:
    """Reads `tokens` [1, n], and returns the next logits [1, vocabulary] and the updated cache.

    For a model without `extend`, the cache holds the tokens themselves, and the model reads all of
    them again.
    """
    start, contents = cache
    end = start + jnp.asarray(tokens.shape[1], np.int32)
    if hasattr(model, "extend"):
        logits, contents = model.extend(tokens, start, contents)
        return logits, (end, contents)
    contents = jax.lax.dynamic_update_slice_in_dim(contents, tokens, start, axis=1)
    return model(contents)[:, end - 1], (end, contents)
