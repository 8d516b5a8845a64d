"""Finding the operation from which a function's NaN or infinity stems."""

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
    """Where a value that is not finite first arose."""

    output: int  # which of the function's results it spoils first
    is_nan: bool
    operation: str  # or the path of an argument
    is_argument: bool = False
    scopes: tuple[str, ...] = ()  # of `jax.named_scope`, from the outermost
    line: str = ""  # the innermost of the user's code

    def innermost(self, names: Collection[str]) -> str | None:
        return next((scope for scope in reversed(self.scopes) if scope in names), None)


class NanFinder:
    """Runs a function with every intermediate value checked, and follows a bad output back.

    A NaN or an infinity that reaches no output, such as that of a mask, is no fault.
    """

    def __init__(self, function: Callable[[Tree], Tree], like: Tree) -> None:
        """`function` returns a tuple of trees."""
        closed, results = jax.make_jaxpr(function, return_shape=True)(like)
        numbers = [n for n, tree in enumerate(results) for _ in jax.tree.leaves(tree)]
        self._outputs = list(zip(closed.jaxpr.outvars, numbers, strict=True))
        jaxpr = closed.jaxpr
        self._makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        paths = [path for path, _ in jax.tree.leaves_with_path(like)]
        self._arguments = dict(zip(jaxpr.invars, paths, strict=True))
        used = {x for equation in jaxpr.eqns for x in equation.invars if isinstance(x, core.Var)}
        used |= {x for x in jaxpr.outvars if isinstance(x, core.Var)}
        self._floats = [x for x in (*jaxpr.invars, *self._makers) if x in used and _is_float(x)]
        debug_info = jaxpr.debug_info._replace(result_paths=("",) * len(self._floats))
        exposed = jaxpr.replace(outvars=self._floats, debug_info=debug_info)
        every_value = core.jaxpr_as_fun(core.ClosedJaxpr(exposed, closed.consts))
        self._states = jax.jit(lambda *leaves: [_state(x) for x in every_value(*leaves)])

    def __call__(self, argument: Tree) -> Origin | None:
        """The origin of the first output that is not finite, if there is one."""
        states = map(int, self._states(*jax.tree.leaves(argument)))
        bad = {var: state for var, state in zip(self._floats, states, strict=True) if state}

        def among_the_bad(values: Tree) -> list[core.Var]:
            return [x for x in values if isinstance(x, core.Var) and x in bad]

        if not (spoilt := [(x, number) for x, number in self._outputs if among_the_bad([x])]):
            return None
        var, output = spoilt[0]
        causes = [var]
        while causes:
            var = max(causes, key=bad.__getitem__)  # an infinity beside a NaN may be meant
            causes = among_the_bad(self._makers[var].invars) if var in self._makers else []
        if var in self._arguments:
            path = jax.tree_util.keystr(self._arguments[var], simple=True, separator=".")
            return Origin(output, bad[var] == _NAN, path, is_argument=True)
        return _origin(self._makers[var], output, bad[var] == _NAN)


def _is_float(var: Tree) -> bool:
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.floating)


def _state(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x).any(), _NAN, jnp.where(jnp.isinf(x).any(), _INFINITE, _FINITE))


def _origin(equation: core.JaxprEqn, output: int, is_nan: bool) -> Origin:
    stack, traceback = str(equation.source_info.name_stack), equation.source_info.traceback
    every: list[Any] = traceback.frames if traceback else []
    frames = [frame for frame in every if is_users_file(frame.file_name)]
    return Origin(
        output,
        is_nan,
        str(equation.params.get("name", equation.primitive.name)),
        scopes=tuple(re.split(r"[/()]", stack)),  # such as transpose(jvp(loss))/model/conv
        line=f"{frames[0].file_name}, line {frames[0].line_num}" if frames else "",
    )
