"""A language model's two calls for generation: an empty cache, and reading tokens into one."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ropeway.devices.target import Tree
from ropeway.pipelines.data.text.sampling import CHUNK, Decoder
from ropeway.pipelines.tasks.task import BoundModel


def context_of(structure: Any, window: int) -> int:
    """Returns the most tokens that a model reads: its own `context`, or its training windows'."""
    return getattr(structure, "context", window) if hasattr(structure, "extend") else window


def capacity_for(structure: Any, window: int, longest: int) -> int:
    """Returns the size of a cache that is not much larger than a text of `longest` tokens needs."""
    context = context_of(structure, window)
    rounded = max(CHUNK, 1 << (longest - 1).bit_length())  # so that few sizes are compiled
    return min(context, rounded) if hasattr(structure, "extend") else context


def decoder_of(model: BoundModel, window: int, longest: int) -> Decoder:
    """Returns a decoder for texts of up to `longest` tokens."""
    capacity = capacity_for(model.structure, window, longest)
    empty = empty_cache(model.structure, capacity)  # copied for each use, as a call gives it up
    return Decoder(capacity, lambda: jax.tree.map(np.copy, empty), partial(model, next_logits))


def empty_cache(structure: Any, capacity: int) -> Tree:
    """Returns the number of tokens read, which is 0, and the model's cache for one text."""
    if hasattr(structure, "extend"):
        shapes = jax.eval_shape(lambda: structure.empty_cache(1, capacity))
        return np.int32(0), jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return np.int32(0), np.zeros((1, capacity), np.int32)


def next_logits(model: Any, tokens: jax.Array, cache: Tree) -> tuple[jax.Array, Tree]:
    """Reads tokens [1, n] after those in the cache, and gives the next one's logits [1, tokens].

    For a model without `extend`, the cache holds the tokens themselves, and all are read again.
    """
    start, kept = cache
    end = start + jnp.asarray(tokens.shape[1], np.int32)
    if hasattr(model, "extend"):
        logits, kept = model.extend(tokens, start, kept)
        return logits, (end, kept)
    kept = jax.lax.dynamic_update_slice_in_dim(kept, tokens, start, axis=1)
    return model(kept)[:, end - 1], (end, kept)
