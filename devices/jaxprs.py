"""Reading, interpreting and rewriting jaxprs, in a way that suits every JAX that Ropeway allows.

A target's `Rewrite` calls `rewritten`, which replaces equations in a traced forward pass before it
is differentiated. The neutral graph and the sharded step each `interpret` a whole step.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import ArrayLike

from ropeway.devices.target import Tree

V = TypeVar("V")
Atom = core.Var | core.Literal  # an operand or a result of an equation
Body = core.Jaxpr | core.ClosedJaxpr  # JAX 0.12 has one class for both
Producers = dict[core.Var, core.JaxprEqn]  # the equation that produces each variable
Replacement = Callable[[core.JaxprEqn, Producers], core.JaxprEqn | None]

CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")  # primitives
# The primitives whose bodies are rewritten. A function with a custom derivative must keep its body.
_WITH_BODIES = ("jit", "closed_call", "remat2", "scan", "cond")


def rewritten(forward: Callable[[], Tree], replacement: Replacement) -> Tree:
    """Computes `forward()`, replacing each equation for which `replacement` returns a new one."""
    closed, shapes = jax.make_jaxpr(forward, return_shape=True)()
    results = core.jaxpr_as_fun(_replaced(closed, replacement))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def interpret(
    body: Body,
    arguments: Sequence[V],
    constant: Callable[[Atom, ArrayLike], V],
    apply: Callable[[core.JaxprEqn, list[V]], list[V]],
) -> list[V]:
    """Runs a jaxpr on values of the caller's own kind, and returns its results.

    `constant` makes such a value of a constant or a literal, and `apply` gives an equation's
    results for its operands.
    """
    jaxpr, arrays = unclosed(body), body.consts if isinstance(body, core.ClosedJaxpr) else ()
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, array in zip(jaxpr.constvars, arrays, strict=True):
        values[variable] = constant(variable, array)

    def read(atom: Atom) -> V:
        return constant(atom, atom.val) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def as_call(
    function: Callable[..., Tree], operands: Sequence[Atom], replaced: core.JaxprEqn
) -> core.JaxprEqn:
    """Returns an equation that calls `function` on `operands`, to take the place of `replaced`."""
    with jax.disable_jit(False):  # `device=interpreter` would trace through the call
        (call,) = jax.make_jaxpr(jax.jit(function))(*(operand.aval for operand in operands)).eqns
    closed_over = call.invars[: len(call.invars) - len(operands)]
    assert not closed_over, "a replacement takes all its arrays as arguments"
    return call.replace(invars=operands, outvars=replaced.outvars, source_info=replaced.source_info)


def aval_of(atom: Any) -> jax.core.ShapedArray:
    """Returns a variable's or literal's abstract value, whose static type in JAX has no shape."""
    return atom.aval


def shape_of(atom: Atom) -> tuple[int, ...]:
    """Returns the shape of a jaxpr's variable or literal."""
    return aval_of(atom).shape


def is_float(atom: Atom) -> bool:
    """Returns whether a jaxpr's variable or literal holds floating-point numbers."""
    return jnp.issubdtype(aval_of(atom).dtype, jnp.floating)


def is_recomputation(equation: core.JaxprEqn) -> bool:
    """Returns whether an equation is a backward pass of `jax.checkpoint` that needs a barrier."""
    return bool(equation.params.get("differentiated") and equation.params["prevent_cse"])


def unclosed(body: Body) -> core.Jaxpr:
    """Returns the jaxpr itself, whether or not it comes with its constants."""
    return body.jaxpr if isinstance(body, core.ClosedJaxpr) else body


def called_jaxpr(call: core.JaxprEqn) -> Body:
    """Returns the body of an equation whose primitive is one of `CALLS`."""
    return call.params.get("jaxpr") or call.params["call_jaxpr"]


def bodies_of(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    """Yields the jaxprs that an equation calls, loops over or chooses among."""
    for param in equation.params.values():
        for value in param if isinstance(param, tuple) else (param,):
            if isinstance(value, Body):
                yield unclosed(value)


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


def producer_of(
    atom: Atom, producers: Producers, primitive: core.Primitive | None = None
) -> core.JaxprEqn | None:
    """Returns the equation that produces a variable, or None.

    If `primitive` is given, an equation of any other primitive also gives None.
    """
    maker = None if isinstance(atom, core.Literal) else producers.get(atom)
    return maker if maker and primitive in (None, maker.primitive) else None


def is_call_of(
    function: Callable[..., jax.Array], equation: core.JaxprEqn, **options: object
) -> bool:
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


def _text(body: Body) -> str:
    """Returns a jaxpr's text without matmul precisions, which depend on the tracing context."""
    return re.sub(r"\s|precision=(\([^)]*\)|\S+)", "", str(body))


def _replaced(body: Any, replacement: Replacement) -> Any:
    """Applies `replacement` to a jaxpr, or to the tuple of a `cond`'s branches.

    If nothing changes, the result is the same object.
    """
    if isinstance(body, tuple):
        branches = tuple(_replaced(branch, replacement) for branch in body)
        return body if branches == body else branches
    jaxpr = unclosed(body)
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
