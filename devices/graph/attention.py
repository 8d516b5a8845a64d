"""Attention as a whole operator, and recognising a call of it in a jaxpr.

The operands are [batch, length, heads, head_size]. The key and value may have fewer heads. A
mask [batch, 1, length, length] may follow them, which says which keys each query sees.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from ropeway.devices.graph.rules import whole
from ropeway.devices.jaxprs import is_call_of

HIDDEN = -1e30  # added to the score of a position that is not seen. CANN takes no infinity
_jitted = jax.jit(jax.nn.dot_product_attention, static_argnames=("is_causal", "implementation"))


@whole
def attention(query: Array, key: Array, value: Array, *mask: Array, causal: bool) -> Array:
    """Computes scaled dot-product attention."""
    return _plain(query, key, value, mask, causal)


@whole
def attention_grad(dy: Array, *operands: Array, causal: bool) -> tuple[Array, ...]:
    """Returns the gradients of attention's query, key and value."""
    plain = functools.partial(_plain, mask=operands[3:], causal=causal)
    return jax.vjp(plain, *operands[:3])[1](dy)


def _plain(query: Array, key: Array, value: Array, mask: tuple[Array, ...], causal: bool) -> Array:
    """Computes attention directly, as JAX's own function makes a mask of the batch's size."""
    (batch, length, _, size), key_heads = query.shape, key.shape[2]
    grouped = query.reshape(batch, length, key_heads, -1, size)
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key, preferred_element_type=jnp.float32)
    scores *= size**-0.5
    if causal:
        scores += jnp.triu(jnp.full((length, length), HIDDEN), 1)
    for visible in mask:
        scores += jnp.where(visible[:, None], 0.0, HIDDEN)
    weights = jax.nn.softmax(scores).astype(value.dtype)
    return jnp.einsum("bkgts,bskh->btkgh", weights, value).reshape(query.shape)


def causality_of(equation: core.JaxprEqn) -> bool | None:
    """Returns whether a call of the jitted `jax.nn.dot_product_attention` is causal.

    It returns None if the call has any option but that or a mask, or if it is not such a call.
    """
    shapes: list[tuple[int, ...]] = [getattr(x.aval, "shape", ()) for x in equation.invars]
    if [*map(len, shapes)] not in ([4] * 3, [4] * 4) or shapes[0][1] != shapes[1][1]:
        return None
    batch, length = shapes[0][:2]
    if shapes[3:] not in ([], [(batch, 1, length, length)]):
        return None
    call = dot_product_attention
    return next((x for x in (True, False) if is_call_of(call, equation, is_causal=x)), None)


def dot_product_attention(*operands: Array, **options: object) -> Array:
    """Calls JAX's function of this name, with a fourth operand as its mask."""
    mask = {"mask": operands[3]} if operands[3:] else {}
    if mask and mask["mask"].dtype != bool:
        raise TypeError("the fourth operand is no mask")
    return _jitted(*operands[:3], **mask, **options)
