"""A search for the operation that first produces a NaN or an infinity in a function."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from ropeway.devices.target import Tree
from ropeway.tracebacks import is_users_file

_FINITE, _INFINITE, _NAN = range(3)


@dataclass(frozen=True)
class Origin:
    """The operation or argument in which a value that is not finite first appears."""

    output: int  # the index of the function's first result that is not finite
    is_nan: bool
    operation: str  # the operation's name, or the argument's path if `is_argument`
    is_argument: bool = False
    scopes: tuple[str, ...] = ()  # the enclosing `jax.named_scope`s, outermost first
    line: str = ""  # the innermost line of the user's code in the traceback

    def innermost(self, names: Collection[str]) -> str | None:
        """Returns the innermost scope that is among `names`, or None."""
        return next((scope for scope in reversed(self.scopes) if scope in names), None)


class NanFinder:
    """Runs a function with every intermediate value checked, and follows a bad output back.

    It ignores a NaN or an infinity that reaches no output, such as the -inf of an attention mask.
    """

    def __init__(self, function: Callable[[Tree], Tree], sample: Tree) -> None:
        """Traces `function`, which returns a tuple of trees, for arguments shaped as `sample`."""
        closed, results = jax.make_jaxpr(function, return_shape=True)(sample)
        numbers = [n for n, tree in enumerate(results) for _ in jax.tree.leaves(tree)]
        self._outputs = list(zip(closed.jaxpr.outvars, numbers, strict=True))
        jaxpr = closed.jaxpr
        self._producers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        paths = [path for path, _ in jax.tree.leaves_with_path(sample)]
        self._arguments = dict(zip(jaxpr.invars, paths, strict=True))
        used = {x for equation in jaxpr.eqns for x in equation.invars if isinstance(x, core.Var)}
        used |= {x for x in jaxpr.outvars if isinstance(x, core.Var)}
        self._floats = [x for x in (*jaxpr.invars, *self._producers) if x in used and _is_float(x)]
        # A copy of the jaxpr that outputs every floating-point value.
        debug_info = jaxpr.debug_info._replace(result_paths=("",) * len(self._floats))
        exposed = jaxpr.replace(outvars=self._floats, debug_info=debug_info)
        every_value = core.jaxpr_as_fun(core.ClosedJaxpr(exposed, closed.consts))
        self._statuses = jax.jit(lambda *leaves: [_status(x) for x in every_value(*leaves)])

    def __call__(self, argument: Tree) -> Origin | None:
        """Returns the origin of the first output that is not finite, or None if all are finite."""
        statuses = map(int, self._statuses(*jax.tree.leaves(argument)))
        bad = {var: status for var, status in zip(self._floats, statuses, strict=True) if status}

        def bad_among(values: Tree) -> list[core.Var]:
            return [x for x in values if isinstance(x, core.Var) and x in bad]

        if not (bad_outputs := [(x, number) for x, number in self._outputs if bad_among([x])]):
            return None
        var, output = bad_outputs[0]
        causes = [var]
        while causes:
            var = max(causes, key=bad.__getitem__)  # NaN first: an infinity may be intended
            causes = bad_among(self._producers[var].invars) if var in self._producers else []
        if var in self._arguments:
            path = jax.tree_util.keystr(self._arguments[var], simple=True, separator=".")
            return Origin(output, bad[var] == _NAN, path, is_argument=True)
        return _origin(self._producers[var], output, bad[var] == _NAN)


def _is_float(var: Tree) -> bool:
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.floating)


def _status(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(), _NAN, jnp.where(jnp.isinf(x).any(), _INFINITE, _FINITE))


def _origin(equation: core.JaxprEqn, output: int, is_nan: bool) -> Origin:
    stack, traceback = str(equation.source_info.name_stack), equation.source_info.traceback
    all_frames: list[Any] = traceback.frames if traceback else []
    frames = [frame for frame in all_frames if is_users_file(frame.file_name)]
    return Origin(
        output,
        is_nan,
        str(equation.params.get("name", equation.primitive.name)),
        scopes=tuple(re.split(r"[/()]", stack)),  # such as transpose(jvp(loss))/model/conv
        line=f"{frames[0].file_name}, line {frames[0].line_num}" if frames else "",
    )
