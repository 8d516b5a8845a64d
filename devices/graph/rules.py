"""What rewrites are written with."""

from typing import Any

import jax
from jax.extend import core

# Stands in a jaxpr for a core operator that has no JAX primitive of just its form.
operator_p = core.Primitive("core_operator")
operator_p.def_abstract_eval(lambda *_, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))


def operator(op: str, *operands: jax.Array, shape: tuple[int, ...], **attrs: Any) -> jax.Array:
    """Puts a core operator into the jaxpr being traced, with the type of its last operand."""
    dtype = operands[-1].dtype
    return operator_p.bind(
        *operands, op=op, shape=tuple(shape), dtype=dtype, attrs=tuple(attrs.items())
    )


class Unsupported(Exception):
    """The error of a rewrite that cannot handle a form of its primitive, which it names."""
