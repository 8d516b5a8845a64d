"""A jaxpr as one flat list of equations, with calls inlined and rare primitives rewritten.

Each value records when it is known. What is known on the host, such as random masks, schedules and
constants, is computed there in JAX, as not every device can make JAX's random bits. Ascend, for
example, has no uint32 arithmetic.
"""

import enum
import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jax.typing import ArrayLike

from ropeway.devices.graph.control import recomputed
from ropeway.devices.graph.ir import MEAN, SHARDING
from ropeway.devices.graph.rewrites import PLAIN_BODIES, REWRITES, is_along_first_axis
from ropeway.devices.graph.rules import DECOMPOSITIONS, Unsupported, decomposed, operator_p
from ropeway.devices.jaxprs import (
    CALLS,
    Atom,
    Body,
    aval_of,
    called_jaxpr,
    interpret,
    is_recomputation,
    unclosed,
)
from ropeway.devices.replicas import AXIS, is_mean
from ropeway.devices.target import on_host


class Known(enum.IntEnum):
    """The point at which a value is known. A result is known as late as its latest operand."""

    ALWAYS = 0
    ON_HOST = 1  # from the step's shared values and the replica's index
    ON_DEVICE = 2


@dataclass(eq=False)
class Value:
    """A variable or constant of the inlined jaxpr, with its type and when it is known."""

    aval: jax.core.ShapedArray
    known: Known
    producer: "Equation | None" = None
    constant: ArrayLike | None = None


@dataclass(eq=False)
class Equation:
    """One primitive's call in the inlined jaxpr, with the layer and line that it comes from."""

    source: core.JaxprEqn
    inputs: list[Value]
    layer: str
    where: source_info_util.SourceInfo  # of the user's own equation, if this comes from a rewrite
    refusal: str = ""  # why a rewrite did not apply
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of the primitive, or of the graph's operator that the equation stands for."""
        primitive, params = self.source.primitive, self.source.params
        if primitive is operator_p:
            return params["op"]
        return MEAN if is_mean(self.source) else primitive.name


class Inliner:
    """A collector of a jaxpr's equations that inlines calls and applies the rewrites.

    It keeps the whole operators that `whole` names, and decomposes the others.
    """

    def __init__(self, replicas: int, whole: Collection[str]) -> None:
        self.equations: list[Equation] = []
        self._axes, self._whole = [(AXIS, replicas)], whole
        self._traces: dict[Hashable, Body] = {}
        self._literals: dict[Hashable, Value] = {}
        self._host_equations: dict[Hashable, Equation] = {}

    def inline(
        self,
        body: Body,
        arguments: Sequence[Value],
        layer: str = "",
        where: source_info_util.SourceInfo | None = None,
    ) -> list[Value]:
        """Appends a jaxpr's equations, applied to these arguments, and returns its results."""

        def apply(source: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
            scope = _scope(source) or layer
            return self._results(Equation(source, inputs, scope, where or source.source_info))

        return interpret(body, arguments, self._constant, apply)

    def host_function(
        self, arguments: Sequence[Value], results: Sequence[Value], replicas: int
    ) -> Callable[..., list[np.ndarray]]:
        """Returns a function that computes `results` from `arguments` in JAX, on the host.

        Each result has the shape [replicas, ...].
        """
        equations = self._needed_by(results)

        def evaluate(*given: jax.Array) -> list[jax.Array]:
            values = dict(zip(arguments, given, strict=True))

            def read(value: Value) -> ArrayLike | None:
                return values.get(value, value.constant)

            for equation in equations:
                primitive = equation.source.primitive
                outputs = primitive.bind(*map(read, equation.inputs), **equation.source.params)
                listed = outputs if primitive.multiple_results else [outputs]
                values.update(zip(equation.outputs, listed, strict=True))
            return [jnp.asarray(read(value), value.aval.dtype) for value in results]

        compiled = jax.jit(jax.vmap(evaluate, in_axes=None, axis_name=AXIS, axis_size=replicas))

        def call(*given: np.ndarray) -> list[np.ndarray]:
            with on_host():
                return [np.asarray(result) for result in compiled(*given)] if results else []

        return call

    def _constant(self, atom: Atom, array: ArrayLike) -> Value:
        value = Value(aval_of(atom), Known.ALWAYS, constant=array)
        if isinstance(atom, core.Literal):
            return self._literals.setdefault((atom.aval, np.asarray(array).tobytes()), value)
        return value

    def _results(self, equation: Equation) -> list[Value]:
        source, inputs = equation.source, equation.inputs
        known = max((value.known for value in inputs), default=Known.ALWAYS)
        if source.primitive is operator_p and equation.name not in DECOMPOSITIONS:
            known = Known.ON_DEVICE
        elif equation.name in ("axis_index", "psum", *SHARDING):
            known = max(known, Known.ON_HOST)
        try:
            if body := self._body(equation, known):
                return self.inline(body, inputs, equation.layer, equation.where)
        except Unsupported as error:
            equation.refusal = str(error)
        if known is not Known.ON_DEVICE:  # merge repeats, so that a learning rate is sent once
            key = source.primitive, *source.params.items(), *inputs
            if (first := self._host_equations.setdefault(key, equation)) is not equation:
                return first.outputs
        equation.outputs = [Value(aval_of(x), known, equation) for x in source.outvars]
        self.equations.append(equation)
        return equation.outputs

    def _body(self, equation: Equation, known: Known) -> Body | None:
        """Returns the jaxpr that replaces an equation, or None if the equation stays."""
        primitive, params = equation.source.primitive, equation.source.params
        if known is Known.ON_DEVICE and equation.name in self._whole and _has_whole_form(equation):
            return None
        if is_recomputation(equation.source) and known is Known.ON_DEVICE:
            return self._traced(recomputed, params, equation.inputs)
        if primitive.name in CALLS:
            body = called_jaxpr(equation.source)
            plain = PLAIN_BODIES.get(_name_in_jax(body))
            return self._traced(plain, {}, equation.inputs) if plain else body
        if primitive is operator_p:
            is_whole = equation.name in DECOMPOSITIONS
            return self._traced(decomposed, params, equation.inputs) if is_whole else None
        rewrite = REWRITES.get(equation.name) if known is Known.ON_DEVICE else None
        return self._traced(rewrite, params, equation.inputs) if rewrite else None

    def _traced(
        self, function: Callable[..., object], params: Mapping[str, object], inputs: Sequence[Value]
    ) -> Body:
        shapes = [jax.ShapeDtypeStruct(value.aval.shape, value.aval.dtype) for value in inputs]
        if (key := (function, *params.items(), *shapes)) not in self._traces:
            trace = jax.make_jaxpr(functools.partial(function, **params), axis_env=self._axes)
            self._traces[key] = trace(*shapes)
        return self._traces[key]

    def _needed_by(self, results: Iterable[Value]) -> list[Equation]:
        """Returns the equations that these results depend on, in order."""
        needed = {value.producer for value in results}
        for equation in reversed(self.equations):
            if equation in needed:
                needed.update(value.producer for value in equation.inputs)
        return [equation for equation in self.equations if equation in needed]


def _has_whole_form(equation: Equation) -> bool:
    """Returns whether an equation fits its whole operator.

    Whole operators take only floats, and a mean takes floats of one type. A `cumsum` runs only
    forwards, and a collective works only along the first axis.
    """
    types = {value.aval.dtype for value in equation.inputs}
    is_float = jnp.issubdtype(equation.inputs[0].aval.dtype, jnp.floating)
    is_mixed = equation.name == MEAN and len(types) > 1
    params = equation.source.params
    is_other_collective = equation.name in SHARDING and not is_along_first_axis(**params)
    return is_float and not (is_mixed or is_other_collective or params.get("reverse"))


def _name_in_jax(body: Body) -> str:
    """Returns a JAX function's name, or "" for a user's function, which may have the same name."""
    function = unclosed(body).debug_info
    return function.func_name if (function.func_filename or "").startswith(jax.__path__[0]) else ""


def _scope(source: core.JaxprEqn) -> str:
    """Returns the innermost `jax.named_scope`, such as conv1 in `transpose(jvp(conv1))`."""
    scopes = (
        entry.rstrip(")").rpartition("(")[2]
        for entry in str(source.source_info.name_stack).split("/")
    )
    return next((scope for scope in reversed(list(scopes)) if re.fullmatch(r"[\w.]+", scope)), "")


def place(equation: Equation) -> str:
    """Returns the layer and the source line that an equation comes from, for a message."""
    line = source_info_util.summarize(equation.where)
    return " at ".join(filter(None, [equation.layer and f"layer {equation.layer}", line]))
