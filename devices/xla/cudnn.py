"""The rewrite for NVIDIA cards, which uses cuDNN's fused attention wherever that is sound."""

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
    # A mask is left to XLA. With cuDNN 9.19 on an H100, a step of packed chats never finished, and
    # a masked gradient can be NaN: pytorch/pytorch#196678.
    if len(equation.invars) != 3 or (causal := causality_of(equation)) is None:
        return None
    fused = functools.partial(_attention, causal=causal)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(aval_of, equation.invars)]
    try:
        # JAX checks the operands again when it differentiates, and more strictly.
        jax.eval_shape(jax.grad(lambda heads: fused(*heads).astype(float).sum()), shapes)
        return as_call(fused, equation.invars, equation)
    except NotImplementedError:  # cuDNN lacks this type or head size on this card
        return None


def _attention(*heads: jax.Array, causal: bool) -> jax.Array:
    """Calls cuDNN, whose gradient JAX refuses at an odd length, such as a ViT's 197 tokens."""
    fused = functools.partial(dot_product_attention, is_causal=causal, implementation="cudnn")
    batch, length = heads[0].shape[:2]
    if length % 2 == 0:
        return fused(*heads)
    padded = (jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0))) for x in heads)
    real_keys = None if causal else jnp.full(batch, length, jnp.int32)  # causality hides the last
    return fused(*padded, key_value_seq_lengths=real_keys)[:, :length]
