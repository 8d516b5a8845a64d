"""The primitive and the decorator with which rewrites and whole operators are written."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from ropeway.devices.target import Tree

Attributes = tuple[tuple[str, object], ...]

# Each whole operator's decomposition: the same function, in plain JAX or in smaller whole ones.
DECOMPOSITIONS: dict[str, Callable[..., Tree]] = {}
whole_layers = jax.make_user_context(())  # the names of the layers that are traced as one operator

# In a jaxpr, this primitive stands for any graph operator that no JAX primitive matches exactly.
operator_p = core.Primitive("graph_operator")
operator_p.multiple_results = True
operator_p.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray(*x) for x in results])


class Unsupported(Exception):
    """The error for a form of a primitive that its rewrite cannot handle. It names the form."""


def operator(op: str, *operands: Array, shape: tuple[int, ...], **attrs: object) -> Array:
    """Puts a core operator into the jaxpr being traced, with the type of its last operand."""
    results = ((tuple(shape), operands[-1].dtype),)
    return operator_p.bind(*operands, op=op, results=results, attrs=tuple(attrs.items()))[0]


def ints(numbers: Iterable[int]) -> tuple[int, ...]:
    """Returns numbers as an attribute holds them, which is without NumPy's types."""
    return tuple(map(int, numbers))


def whole(decomposition: Callable[..., Tree]) -> Callable[..., Any]:
    """Turns a function into a whole operator of the same name.

    The function is the operator's decomposition. Its keyword-only parameters become the operator's
    attributes, so it must name each of them.
    """
    op, keywords = decomposition.__name__, inspect.getfullargspec(decomposition).kwonlyargs
    DECOMPOSITIONS[op] = jitted = jax.jit(decomposition, static_argnames=keywords)

    @functools.wraps(decomposition)
    def bind(*operands: Array, **attrs: object) -> Tree:
        shapes, structure = jax.tree.flatten(jitted.eval_shape(*operands, **attrs))
        results = tuple((x.shape, x.dtype) for x in shapes)
        arrays = operator_p.bind(*operands, op=op, results=results, attrs=tuple(attrs.items()))
        return jax.tree.unflatten(structure, arrays)

    return bind


def decomposed(*operands: Array, op: str, attrs: Attributes, **_: object) -> list[Array]:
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
