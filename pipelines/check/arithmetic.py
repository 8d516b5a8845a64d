"""Counting a step's arithmetic, and measuring how much a device can do."""

import math
import time

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ropeway.devices.jaxprs import bodies_of, shape_of
from ropeway.devices.precision import DTYPES, matmul_precision
from ropeway.devices.target import Signature, Target, Tree
from ropeway.ranges import Precision

_PRODUCTS = 16  # in one call


def operations(traced: core.ClosedJaxpr) -> int:
    """Returns the multiplications and additions in a function's matrix products and convolutions.

    XLA's own analysis would count the body of a loop only once.
    """
    return _operations(dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))[0])


def _operations(jaxpr: core.Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive is jax.lax.dot_general_p:
            (summed, _), _ = params["dimension_numbers"]
            terms = math.prod(shape_of(equation.invars[0])[axis] for axis in summed)
            total += 2 * terms * math.prod(shape_of(equation.outvars[0]))
        elif equation.primitive is jax.lax.conv_general_dilated_p:
            kernel = shape_of(equation.invars[1])
            terms = math.prod(kernel) // kernel[params["dimension_numbers"].rhs_spec[0]]
            products = terms * math.prod(shape_of(equation.outvars[0]))
            total += 2 * products // math.prod(params["lhs_dilation"])  # without inserted zeros
        total += params.get("length", 1) * sum(map(_operations, bodies_of(equation)))
    return total


def peak_rate(target: Target, precision: Precision) -> float:
    """Returns the operations a second of large matrix products, which no model exceeds by much."""
    side = 8192 if target.info.available else 1024

    def step(state: Tree, _shared: Tree, _rows: Tree) -> tuple[Tree, Tree]:
        with matmul_precision(precision):
            product = target.info.rewrite(lambda: state[0] @ state[1])
        return (product, state[1]), product[0, 0].astype(np.float32)

    # These keep their size from product to product. A card would multiply zeros faster.
    noise = np.random.default_rng(0).standard_normal((2, side, side), np.float32) / side**0.5
    state, rows = tuple(noise.astype(DTYPES[precision])), np.zeros((_PRODUCTS, 1), np.float32)
    program = target.load(step, Signature.of(state, (), rows[0], _PRODUCTS))
    program.compile()
    program.write(state)
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        program.run((), rows)
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 * _PRODUCTS / min(seconds)
