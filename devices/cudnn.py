"""For NVIDIA cards: cuDNN's fused attention in place of XLA's, wherever it takes the operands."""

import functools
from collections.abc import Callable

import jax
from jax.extend import core

from ropeway.devices.graph.attention import causality_of
from ropeway.devices.jaxprs import Makers, as_call, rewritten
from ropeway.devices.target import Tree


def with_fused_attention(forward: Callable[[], Tree]) -> Tree:
    """Computes `forward()`, without ever holding a half-precision attention's matrix of scores."""
    return rewritten(forward, _fused)


def _fused(equation: core.JaxprEqn, _makers: Makers) -> core.JaxprEqn | None:
    if (causal := causality_of(equation)) is None:
        return None
    fused = functools.partial(
        jax.nn.dot_product_attention, is_causal=causal, implementation="cudnn"
    )
    try:
        return as_call(fused, equation.invars, equation)
    except NotImplementedError:  # how JAX refuses a type or a head size, which depends on the card
        return None
