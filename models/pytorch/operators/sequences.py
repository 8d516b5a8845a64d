"""PyTorch's operators on sequences: attention and the recurrent layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.models.attention import fused_attention

Dropout = Callable[..., Array]  # (values, rate), for values whose first axis is the batch
State = tuple[Array, ...]  # of a recurrent layer: its output, and an LSTM's memory
_HIDDEN = -1e30  # the score of what is not seen. Some devices take no infinity


def attention(
    dropout: Dropout,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    rate: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """Attends from [..., heads, length, size]. In its usual form, it is one call for the target."""
    size, (rows, columns) = query.shape[-1], (query.shape[-2], key.shape[-2])
    if scale is not None and not np.isclose(scale, size**-0.5, 1e-9, 0):
        query = query * (scale * size**0.5)
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    query, key = query.astype(value.dtype), key.astype(value.dtype)
    is_one_mask = mask is None or (mask.dtype == bool and mask.shape[-3:-2] in ((), (1,)))
    if query.ndim == 4 and query.shape == key.shape == value.shape and is_one_mask and not rate:
        options: dict[str, Any] = {"is_causal": is_causal}
        if mask is not None:
            options["mask"] = jnp.broadcast_to(mask, (len(query), 1, rows, columns))
        y = fused_attention(*(x.swapaxes(1, 2) for x in (query, key, value)), **options)
        y = y.swapaxes(1, 2)
    else:
        scores = jnp.matmul(query, key.swapaxes(-1, -2), preferred_element_type=jnp.float32)
        scores = scores * size**-0.5  # [..., heads, rows, columns]
        if is_causal:
            scores = jnp.where(np.tri(rows, columns, dtype=bool), scores, _HIDDEN)
        if mask is not None and mask.dtype == bool:
            scores = jnp.where(mask, scores, _HIDDEN)
        elif mask is not None:
            scores = scores + jnp.maximum(mask.astype(jnp.float32), _HIDDEN)
        y = dropout(jax.nn.softmax(scores).astype(value.dtype), rate) @ value
    if mask is None:
        return y
    is_visible = mask if mask.dtype == bool else mask > -np.inf
    return y * is_visible.any(-1, keepdims=True)  # PyTorch gives zeros to a query that sees nothing


def lstm_cell(given: Array, own: Array, state: State) -> State:
    """Returns the next output and memory, from the projections of the input and of the output."""
    enter, keep, new, leave = jnp.split(given + own, 4, axis=-1)
    memory = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(leave) * jnp.tanh(memory), memory


def gru_cell(given: Array, own: Array, state: State) -> State:
    """Returns the next output, from the projections of the input and of the output."""
    x, h = jnp.split(given, 3, axis=-1), jnp.split(own, 3, axis=-1)
    reset, keep = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
    return ((1 - keep) * jnp.tanh(x[2] + reset * h[2]) + keep * state[0],)


def recurrent(
    cell: Callable[[Array, Array, State], State],
    dropout: Dropout,
    x: Array,
    first_state: Array | Sequence[Array],
    weights: Sequence[Array],
    has_biases: bool,
    layers: int,
    rate: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Array, ...]:
    """Returns every position's output, and each part of the last state [layers, batch, size]."""
    x = x if is_batch_first else x.swapaxes(0, 1)  # [batch, length, features]
    directions, last_states = 1 + is_bidirectional, []
    # Each layer and direction has the input's and its own kernel, their biases, and a projection.
    count = len(weights) // (layers * directions)

    def advance(own: Sequence[Array], state: State, given: Array) -> tuple[State, Array]:
        new = cell(given, state[0] @ own[1].T + (own[3] if has_biases else 0), state)
        new = (new[0] @ own[-1].T, *new[1:]) if count % 2 else new  # an LSTM's `proj_size`
        return new, new[0]

    for layer in range(layers):
        x, outputs = dropout(x, rate * (is_training and layer > 0)), []
        for index in range(layer * directions, (layer + 1) * directions):
            own = weights[index * count :][:count]
            given = (x @ own[0].T + (own[2] if has_biases else 0)).swapaxes(0, 1)
            state = tuple(part[index].astype(given.dtype) for part in jax.tree.leaves(first_state))
            step = functools.partial(advance, own)
            state, y = lax.scan(step, state, given, reverse=bool(index % directions))
            last_states.append(state)
            outputs.append(y.swapaxes(0, 1))
        x = jnp.concatenate(outputs, axis=-1)  # [batch, length, directions * size]
    last_state = (jnp.stack(parts) for parts in zip(*last_states, strict=True))
    return x if is_batch_first else x.swapaxes(0, 1), *last_state
