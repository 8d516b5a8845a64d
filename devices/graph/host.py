"""Computing a step's random masks, schedules and constants in JAX, on the host.

Not every device can make JAX's random bits. Ascend, for example, has no uint32 arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ropeway.devices.graph.inline import Inliner, Value
from ropeway.devices.replicas import AXIS
from ropeway.devices.target import on_host


def host_function(
    inliner: Inliner, arguments: Sequence[Value], results: Sequence[Value], replicas: int
) -> Callable[..., list[np.ndarray]]:
    """Returns a function that computes `results` from `arguments` in JAX, on the host.

    Each result has the shape [replicas, ...].
    """
    equations = inliner.needed_by(results)

    def evaluate(*given: Any) -> list[Any]:
        values = dict(zip(arguments, given, strict=True))

        def read(value: Value) -> Any:
            return values.get(value, value.constant)

        for equation in equations:
            primitive = equation.source.primitive
            outputs = primitive.bind(*map(read, equation.inputs), **equation.source.params)
            listed = outputs if primitive.multiple_results else [outputs]
            values.update(zip(equation.outputs, listed, strict=True))
        return [jax.numpy.asarray(read(value), value.aval.dtype) for value in results]

    compiled = jax.jit(jax.vmap(evaluate, in_axes=None, axis_name=AXIS, axis_size=replicas))

    def call(*given: Any) -> list[np.ndarray]:
        with on_host():
            return [np.asarray(result) for result in compiled(*given)] if results else []

    return call
