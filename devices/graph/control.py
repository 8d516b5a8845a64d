"""Loops and branches without control flow: a loop is unrolled, and every branch is computed."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from ropeway.devices.graph import whole
from ropeway.devices.graph.rules import Unsupported
from ropeway.devices.jaxprs import bodies_of, scan_counts

_MOST_EQUATIONS = 50_000  # in one unrolled loop. With more, compiling would take hours


def scan(
    *operands: Array, jaxpr: core.ClosedJaxpr, length: int, reverse: bool, **params: object
) -> list[Array]:
    """Rewrites `scan` as one call of its body for each step."""
    if not 0 < length * _size(jaxpr.jaxpr) <= _MOST_EQUATIONS:
        raise Unsupported(
            f"of {length:,} steps (at most {_MOST_EQUATIONS // _size(jaxpr.jaxpr):,})"
        )
    num_consts, num_carry = scan_counts(params)
    body, end = jax.jit(core.jaxpr_as_fun(jaxpr)), num_consts + num_carry
    constants, carry, sequences = operands[:num_consts], operands[num_consts:end], operands[end:]
    steps, outputs = [jnp.unstack(x) for x in sequences], {}
    for index in reversed(range(length)) if reverse else range(length):
        results = body(*constants, *carry, *(x[index] for x in steps))
        carry, outputs[index] = results[:num_carry], results[num_carry:]
    in_order = (outputs[index] for index in range(length))
    return [*carry, *map(jnp.stack, zip(*in_order, strict=True))]


def _size(jaxpr: core.Jaxpr) -> int:
    """Counts a jaxpr's equations, with all calls inlined and all loops unrolled."""
    bodies = (
        equation.params.get("length", 1) * _size(body)
        for equation in jaxpr.eqns
        for body in bodies_of(equation)
    )
    return max(len(jaxpr.eqns) + sum(bodies), 1)


def cond(
    index: Array, *operands: Array, branches: Sequence[core.ClosedJaxpr], **_: object
) -> list[Array]:
    """Rewrites `cond` as a choice among the results of all its branches."""
    results = [core.jaxpr_as_fun(branch)(*operands) for branch in branches]
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def barrier(*operands: Array) -> list[Array]:
    """Rewrites `optimization_barrier`, whose last operand is the one that is worth waiting for.

    What is computed from the others is then neither started early nor merged with an earlier copy.
    """
    *others, last = operands
    is_large = [x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating) for x in others]
    return [
        *(whole.after(x, last) if large else x for x, large in zip(others, is_large, strict=True)),
        last,
    ]


def recomputed(*operands: Array, jaxpr: core.Jaxpr, **_: object) -> list[Array]:
    """Rewrites the backward pass of `jax.checkpoint`, whose last operand is a cotangent."""
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ()))(*barrier(*operands))


def cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    """Rewrites `cumsum` as sums of x and itself, shifted by 1, 2, 4 and so on."""
    size = x.shape[axis]
    for shift in (2**n for n in range((size - 1).bit_length())):
        edges = [(0, 0, 0)] * x.ndim
        edges[axis] = (-shift, shift, 0) if reverse else (shift, -shift, 0)
        x = x + lax.pad(x, jnp.zeros((), x.dtype), edges)
    return x
