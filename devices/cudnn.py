"""The rewrite for NVIDIA cards, which uses cuDNN's fused attention wherever cuDNN supports it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core

from ropeway.devices.graph.attention import causality_of, dot_product_attention
from ropeway.devices.jaxprs import Producers, as_call, aval_of, rewritten
from ropeway.devices.target import Tree


def with_fused_attention(forward: Callable[[], Tree]) -> Tree:
    """Computes `forward()` with fused half-precision attention, which stores no score matrix."""
    return rewritten(forward, _fused)


def _fused(equation: core.JaxprEqn, _makers: Producers) -> core.JaxprEqn | None:
    if (causal := causality_of(equation)) is None:
        return None
    if aval_of(equation.invars[0]).dtype not in (jnp.bfloat16, jnp.float16):
        return None
    fused = functools.partial(_attention, causal=causal)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(aval_of, equation.invars)]
    try:
        # JAX checks the operands again when it differentiates, and more strictly.
        gradient = jax.grad(lambda heads, mask: fused(*heads, *mask).astype(float).sum())
        jax.eval_shape(gradient, shapes[:3], shapes[3:])
        return as_call(fused, equation.invars, equation)
    except NotImplementedError:  # cuDNN lacks this head size on this card
        return None


def _attention(*operands: jax.Array, causal: bool) -> jax.Array:
    """Calls cuDNN, whose gradient JAX refuses at an odd length, such as a ViT's 197 tokens."""
    fused = functools.partial(dot_product_attention, is_causal=causal, implementation="cudnn")
    heads, masks, (batch, length) = operands[:3], operands[3:], operands[0].shape[:2]
    if length % 2 == 0:
        return fused(*operands)
    padded = [jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in heads]
    padded += [jnp.pad(x, ((0, 0), (0, 0), (0, 1), (0, 1))) for x in masks]
    # A mask or causality hides the added key already.
    real_keys = None if masks or causal else jnp.full(batch, length, jnp.int32)
    return fused(*padded, key_value_seq_lengths=real_keys)[:, :length]
