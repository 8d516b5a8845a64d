"""Replacing equations in a traced forward pass, before it is differentiated."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from ropeway.devices.target import Tree

Producers = dict[Any, core.JaxprEqn]  # the equation that produces each variable
Replacement = Callable[[core.JaxprEqn, Producers], core.JaxprEqn | None]

CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")  # primitives
# The primitives whose bodies are rewritten. A function with a custom derivative must keep its body.
_WITH_BODIES = ("jit", "closed_call", "remat2", "scan", "cond")


def rewritten(forward: Callable[[], Tree], replacement: Replacement) -> Tree:
    """Computes `forward()`, replacing each equation for which `replacement` returns a new one."""
    closed, shapes = jax.make_jaxpr(forward, return_shape=True)()
    results = core.jaxpr_as_fun(_replaced(closed, replacement))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def as_call(
    function: Callable[..., Tree], operands: Sequence[Any], replaced: core.JaxprEqn
) -> core.JaxprEqn:
    """Returns an equation that calls `function` on `operands`, to take the place of `replaced`."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*(operand.aval for operand in operands)).eqns
    closed_over = call.invars[: len(call.invars) - len(operands)]
    assert not closed_over, "a replacement takes all its arrays as arguments"
    return call.replace(invars=operands, outvars=replaced.outvars, source_info=replaced.source_info)


def aval_of(atom: Any) -> Any:
    """Returns a variable's or literal's abstract value, whose static type in JAX has no shape."""
    return atom.aval


def shape_of(atom: Any) -> tuple[int, ...]:
    """Returns the shape of a jaxpr's variable or literal."""
    return atom.aval.shape


def called_jaxpr(call: core.JaxprEqn) -> Any:
    """Returns the body of an equation whose primitive is one of `CALLS`."""
    return call.params.get("jaxpr") or call.params["call_jaxpr"]


def bodies_of(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    """Yields the jaxprs that an equation calls, loops over or chooses among."""
    for param in equation.params.values():
        for value in param if isinstance(param, tuple) else (param,):
            if isinstance(value, core.Jaxpr):
                yield value
            elif isinstance(value, core.ClosedJaxpr):
                yield value.jaxpr


def equations_in(equations: Iterable[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """Yields these equations, and those inside their calls, loops and branches."""
    for equation in equations:
        yield equation
        for body in bodies_of(equation):
            yield from equations_in(body.eqns)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many of a `scan`'s operands are constants, and how many are carried."""
    if "num_consts" in params:  # up to JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def producer_of(atom: Any, producers: Producers, primitive: Any = None) -> core.JaxprEqn | None:
    """Returns the equation that produces a variable, or None.

    If `primitive` is given, an equation of any other primitive also gives None.
    """
    maker = None if isinstance(atom, core.Literal) else producers.get(atom)
    return maker if maker and primitive in (None, maker.primitive) else None


def is_call_of(function: Callable[..., jax.Array], equation: core.JaxprEqn, **options: Any) -> bool:
    """Returns whether an equation calls this JAX function, with exactly these options."""
    body = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
    if (
        not isinstance(body, core.ClosedJaxpr)
        or body.jaxpr.debug_info.func_name != function.__name__
    ):
        return False
    try:
        trace = jax.make_jaxpr(functools.partial(function, **options))
        (expected,) = trace(*(operand.aval for operand in equation.invars)).eqns
    except TypeError:  # the equation has other operands
        return False
    is_same_primitive = expected.primitive is equation.primitive
    return is_same_primitive and _text(called_jaxpr(expected)) == _text(body)


def _text(body: core.ClosedJaxpr) -> str:
    """Returns a jaxpr's text without matmul precisions, which depend on the tracing context."""
    return re.sub(r"\s|precision=(\([^)]*\)|\S+)", "", str(body))


def _replaced(body: Any, replacement: Replacement) -> Any:
    """Applies `replacement` to a jaxpr, or to the tuple of a `cond`'s branches.

    If nothing changes, the result is the same object.
    """
    if isinstance(body, tuple):
        branches = tuple(_replaced(branch, replacement) for branch in body)
        return body if branches == body else branches
    jaxpr = body.jaxpr if isinstance(body, core.ClosedJaxpr) else body
    producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
    equations = [
        replacement(x, producers) or _with_replaced_body(x, replacement) for x in jaxpr.eqns
    ]
    if all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True)):
        return body
    changed = jaxpr.replace(eqns=equations)
    return changed if jaxpr is body else core.ClosedJaxpr(changed, body.consts)


def _with_replaced_body(equation: core.JaxprEqn, replacement: Replacement) -> core.JaxprEqn:
    if equation.primitive.name not in _WITH_BODIES:
        return equation
    key = next(key for key in ("jaxpr", "call_jaxpr", "branches") if key in equation.params)
    body = _replaced(equation.params[key], replacement)
    is_same = body is equation.params[key]
    return equation if is_same else equation.replace(params=equation.params | {key: body})
