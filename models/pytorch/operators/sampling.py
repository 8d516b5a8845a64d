"""The operators that draw random numbers. Each takes a `Draw` before its own arguments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import jax
from jax import Array

from ropeway.models.pytorch.operators import sequences
from ropeway.models.pytorch.operators.table import Operator, in_order, table


class Draw(Protocol):
    """Returns what `sample(key, shape)` gives for this piece of the batch."""

    def __call__(self, sample: Callable[..., Array], shape: Sequence[int]) -> Array: ...


def _kept(draw: Draw, shape: Sequence[int], chance: float) -> Array:
    return draw(lambda key, shape: jax.random.bernoulli(key, chance, shape), shape)


def _dropout(draw: Draw, x: Array, rate: float) -> Array:
    if not rate:
        return x
    return x * _kept(draw, x.shape, 1 - rate).astype(x.dtype) * (rate < 1 and 1 / (1 - rate))


def _with_dropout(function: Operator, *given: Operator) -> Operator:
    return lambda draw, *args, **kwargs: function(*given, partial(_dropout, draw), *args, **kwargs)


TABLE = table(
    {
        "native_dropout": lambda draw, x, rate, on: (_dropout(draw, x, rate * (on != 0)), None),
        "bernoulli.p": lambda draw, x, chance: _kept(draw, x.shape, chance).astype(x.dtype),
        "rand": lambda draw, shape, dtype=None: draw(jax.random.uniform, shape),
        "randn": lambda draw, shape, dtype=None: draw(jax.random.normal, shape),
        "uniform": lambda draw, x, low, high: (
            low + (high - low) * draw(jax.random.uniform, x.shape)
        ),
        "normal_functional": lambda draw, x, mean, std: (
            mean + std * draw(jax.random.normal, x.shape)
        ),
        "rand_like": lambda draw, x, dtype=None: draw(jax.random.uniform, x.shape),
        "randn_like": lambda draw, x, dtype=None: draw(jax.random.normal, x.shape),
        "scaled_dot_product_attention": _with_dropout(sequences.attention),
        "lstm.input": _with_dropout(sequences.recurrent, sequences.lstm_cell),
        "gru.input": _with_dropout(sequences.recurrent, sequences.gru_cell),
    },
    in_order,
)
