"""The rewrite for NVIDIA cards, which uses cuDNN's fused attention wherever cuDNN supports it."""

import functools
from collections.abc import Callable

import jax
from jax.extend import core

from ropeway.devices.graph.attention import causality_of, dot_product_attention
from ropeway.devices.jaxprs import Producers, as_call, rewritten
from ropeway.devices.target import Tree


def with_fused_attention(forward: Callable[[], Tree]) -> Tree:
    """Computes `forward()` with fused half-precision attention, which stores no score matrix."""
    return rewritten(forward, _fused)


def _fused(equation: core.JaxprEqn, _makers: Producers) -> core.JaxprEqn | None:
    if (causal := causality_of(equation)) is None:
        return None
    fused = functools.partial(dot_product_attention, is_causal=causal, implementation="cudnn")
    shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]  # type: ignore[attr-defined]
    try:
        # JAX checks the operands again when it differentiates, and then refuses an odd length.
        gradient = jax.grad(lambda heads, mask: fused(*heads, *mask).astype(float).sum())
        jax.eval_shape(gradient, shapes[:3], shapes[3:])
        return as_call(fused, equation.invars, equation)
    except NotImplementedError:  # cuDNN lacks this type, head size or length on this card
        return None
