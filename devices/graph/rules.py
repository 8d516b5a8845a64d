"""The primitive and the decorators with which rewrites and whole operators are written."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from ropeway.devices.target import Tree

Attributes = tuple[tuple[str, Any], ...]

# Each whole operator's decomposition: the same function, in plain JAX or in smaller whole ones.
DECOMPOSITIONS: dict[str, Callable[..., Tree]] = {}
# (the result's cotangent, the result, *operands, **attributes) -> the operands' cotangents
GRADIENTS: dict[str, Callable[..., Sequence[Array | None]]] = {}

# In a jaxpr, this primitive stands for any graph operator that no JAX primitive matches exactly.
operator_p = core.Primitive("graph_operator")
operator_p.multiple_results = True
operator_p.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray(*x) for x in results])


class Unsupported(Exception):
    """The error for a form of a primitive that its rewrite cannot handle. It names the form."""


def operator(op: str, *operands: Array, shape: tuple[int, ...], **attrs: Any) -> Array:
    """Puts a core operator into the jaxpr being traced, with the type of its last operand."""
    results = ((tuple(shape), operands[-1].dtype),)
    return operator_p.bind(*operands, op=op, results=results, attrs=tuple(attrs.items()))[0]


def whole(decomposition: Callable[..., Tree]) -> Callable[..., Any]:
    """Turns a function into a whole operator of the same name.

    The function is the operator's decomposition. Its keyword-only parameters become the operator's
    attributes, so it must name each of them.
    """
    op, keywords = decomposition.__name__, inspect.getfullargspec(decomposition).kwonlyargs
    DECOMPOSITIONS[op] = jitted = jax.jit(decomposition, static_argnames=keywords)

    @functools.wraps(decomposition)
    def bind(*operands: Array, **attrs: Any) -> Tree:
        shapes, structure = jax.tree.flatten(jitted.eval_shape(*operands, **attrs))
        results = tuple((x.shape, x.dtype) for x in shapes)
        arrays = operator_p.bind(*operands, op=op, results=results, attrs=tuple(attrs.items()))
        return jax.tree.unflatten(structure, arrays)

    return bind


def gradient_of(op: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that enters a function in `GRADIENTS`."""
    return lambda rule: GRADIENTS.setdefault(op, rule)


def with_gradient(*operands: Array, op: str, attrs: Attributes, **params: Any) -> list[Array]:
    """Binds `operator_p` so that JAX takes its gradient from `GRADIENTS`."""

    @jax.custom_vjp
    def bound(*operands: Array) -> list[Array]:
        return operator_p.bind(*operands, op=op, attrs=attrs, **params)

    def forward(*operands: Array) -> tuple[list[Array], Tree]:
        results = bound(*operands)
        return results, (results if len(results) > 1 else results[0], operands)

    def backward(saved: Tree, cotangents: list[Array]) -> tuple[Array | None, ...]:
        result, operands = saved  # any further results are statistics, which have no gradient
        return tuple(GRADIENTS[op](cotangents[0], result, *operands, **dict(attrs)))

    bound.defvjp(forward, backward)
    return bound(*operands)


def decomposed(*operands: Array, op: str, attrs: Attributes, **_: Any) -> list[Array]:
    """Computes a whole operator by its decomposition, from the parameters of `operator_p`."""
    return jax.tree.leaves(DECOMPOSITIONS[op](*operands, **dict(attrs)))


# A task or a model may itself differentiate or vmap a layer. JAX then uses the decomposition.
def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **params: Any) -> Tree:
    dense = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(functools.partial(decomposed, **params), list(primals), dense)


def _batched(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Tree:
    results = jax.vmap(functools.partial(decomposed, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


operator_p.def_impl(decomposed)
mlir.register_lowering(operator_p, mlir.lower_fun(decomposed))
ad.primitive_jvps[operator_p] = _jvp
batching.primitive_batchers[operator_p] = _batched
