"""A jaxpr as one flat list of equations, with calls inlined and rare primitives rewritten."""

import enum
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core, source_info_util

from ropeway.devices.graph.rewrites import PLAIN_BODIES, REWRITES
from ropeway.devices.graph.rules import Unsupported, operator_p

_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")


class Known(enum.IntEnum):
    """The point at which a value is known. A result is known as late as its latest operand."""

    ALWAYS = 0
    ON_HOST = 1  # from the step's shared values and the replica's index
    ON_DEVICE = 2


@dataclass(eq=False)
class Value:
    """A variable or constant of the inlined jaxpr, with its type and when it is known."""

    aval: Any
    known: Known
    producer: "Equation | None" = None
    constant: Any = None


@dataclass(eq=False)
class Equation:
    """One primitive's call in the inlined jaxpr, with the layer and line that it comes from."""

    source: core.JaxprEqn
    inputs: list[Value]
    layer: str
    where: Any  # the source info of the user's own equation, if this one comes from a rewrite
    refusal: str = ""  # why a rewrite did not apply
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.source.primitive.name


class Inliner:
    """A collector of a jaxpr's equations that inlines calls and applies the rewrites."""

    def __init__(self) -> None:
        self.equations: list[Equation] = []

    def inline(
        self, closed: Any, arguments: Sequence[Value], layer: str = "", where: Any = None
    ) -> list[Value]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = Value(variable.aval, Known.ALWAYS, constant=constant)

        def read(atom: Any) -> Value:
            if isinstance(atom, core.Literal):
                return Value(atom.aval, Known.ALWAYS, constant=atom.val)
            return values[atom]

        for source in jaxpr.eqns:
            inputs = list(map(read, source.invars))
            scope = _scope(source) or layer
            equation = Equation(source, inputs, scope, where or source.source_info)
            values.update(zip(source.outvars, self._results(equation), strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, equation: Equation) -> list[Value]:
        source, inputs = equation.source, equation.inputs
        if equation.name in _CALLS:
            body = source.params.get("jaxpr") or source.params["call_jaxpr"]
            if plain := PLAIN_BODIES.get(_name_in_jax(body)):
                body = _traced(plain, inputs)
            return self.inline(body, inputs, equation.layer, equation.where)
        known = max((value.known for value in inputs), default=Known.ALWAYS)
        if source.primitive is operator_p:
            known = Known.ON_DEVICE
        elif equation.name in ("axis_index", "psum"):
            known = max(known, Known.ON_HOST)
        if known is Known.ON_DEVICE and (rewrite := REWRITES.get(equation.name)):
            try:
                body = _traced(functools.partial(rewrite, **source.params), inputs)
            except Unsupported as error:
                equation.refusal = str(error)
            else:
                return self.inline(body, inputs, equation.layer, equation.where)
        equation.outputs = [Value(variable.aval, known, equation) for variable in source.outvars]
        self.equations.append(equation)
        return equation.outputs

    def needed_by(self, results: Iterable[Value]) -> list[Equation]:
        needed = {value.producer for value in results}
        for equation in reversed(self.equations):
            if equation in needed:
                needed.update(value.producer for value in equation.inputs)
        return [equation for equation in self.equations if equation in needed]


def _traced(function: Callable[..., Any], inputs: Sequence[Value]) -> Any:
    shapes = [jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in inputs]
    return jax.make_jaxpr(function)(*shapes)


def _name_in_jax(body: Any) -> str:
    """Empty for a function of the user's, which may have the same name."""
    info = getattr(body, "jaxpr", body).debug_info
    return info.func_name if (info.func_filename or "").startswith(jax.__path__[0]) else ""


def _scope(source: core.JaxprEqn) -> str:
    """The innermost `jax.named_scope`. In a gradient it reads `transpose(jvp(conv1))`."""
    scopes = (
        part.rstrip(")").rpartition("(")[2]
        for part in str(source.source_info.name_stack).split("/")
    )
    return next((scope for scope in reversed(list(scopes)) if re.fullmatch(r"[\w.]+", scope)), "")


def place(equation: Equation) -> str:
    """Returns the layer and the source line that an equation comes from, for a message."""
    line = source_info_util.summarize(equation.where)
    return " at ".join(filter(None, [equation.layer and f"layer {equation.layer}", line]))
