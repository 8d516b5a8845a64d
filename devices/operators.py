"""The operator suite, which compares each kernel that training needs with a reference device."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ropeway.devices.agreement import relative_error
from ropeway.devices.precision import DTYPES, matmul_precision
from ropeway.devices.replicas import AXIS
from ropeway.devices.target import Rewrite, Signature, Step, Target, Tree
from ropeway.ranges import Precision

_SIZES = {"N": 4, "H": 10, "W": 9, "C": 3}  # an even and an odd side pad differently
_KERNEL_LAYOUTS = {"NHWC": "HWIO", "NCHW": "OIHW"}


@dataclass(frozen=True)
class Case:
    """One variant of an operator to test: its function, and the shapes of its operands."""

    operator: str
    variant: str
    function: Callable[..., Array]
    shapes: Sequence[tuple[int, ...]]
    gradients: Sequence[str]  # a name for each operand's gradient


@dataclass(frozen=True)
class Finding:
    """The outcome of comparing one result or gradient with the reference's."""

    operator: str
    variant: str
    error: float | None  # relative; None if it did not run
    failure: str = ""

    def passes(self, tolerance: float) -> bool:
        return self.error is not None and self.error <= tolerance


def cases(*, short: bool) -> Iterator[Case]:
    """Yields the suite's cases. With `short`, each operator has only one variant."""
    variants = list(itertools.product(_KERNEL_LAYOUTS, ("SAME", "VALID"), (1, 2)))
    for layout, padding, stride in [("NHWC", "SAME", 2)] if short else variants:
        variant = f"{layout} {padding} stride {stride}"
        image, kernel_layout = tuple(_SIZES[axis] for axis in layout), _KERNEL_LAYOUTS[layout]
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding=padding,
            dimension_numbers=(layout, kernel_layout, layout),
        )
        kernel = tuple(5 if axis == "O" else 3 for axis in kernel_layout)
        yield Case("convolution", variant, convolve, [image, kernel], ["input", "kernel"])
        window, strides = (tuple(n if axis in "HW" else 1 for axis in layout) for n in (3, stride))
        for name, pool in ("max pool", _max_pool), ("average pool", _average_pool):
            yield Case(
                name, variant, functools.partial(pool, window, strides, padding), [image], ["input"]
            )
    for layout in ["NHWC"] if short else _KERNEL_LAYOUTS:
        image = tuple(_SIZES[axis] for axis in layout)
        scale = tuple(_SIZES[axis] if axis == "C" else 1 for axis in layout)
        yield Case("batch norm", layout, _batch_norm, [image, scale], ["input", "scale"])
    yield Case("matmul", "33×65 by 65×17", jnp.matmul, [(33, 65), (65, 17)], ["left", "right"])
    yield Case("softmax", "33×10", jax.nn.softmax, [(33, 10)], ["input"])


def _max_pool(window: Sequence[int], strides: Sequence[int], padding: str, x: Array) -> Array:
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)


def _average_pool(window: Sequence[int], strides: Sequence[int], padding: str, x: Array) -> Array:
    return lax.reduce_window(x, 0.0, lax.add, window, strides, padding) / int(np.prod(window))


def _batch_norm(x: Array, scale: Array) -> Array:
    axes = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5) * scale


def check_operators(
    target: Target,
    precision: Precision,
    reference: Target,
    reference_precision: Precision,
    *,
    short: bool,
) -> Iterator[Finding]:
    """Runs each case on both devices, and yields a finding for its result and each gradient.

    A target with several replicas also has its all-reduce checked.
    """
    for case in cases(short=short):
        operands = [_numbers(shape, seed) for seed, shape in enumerate(case.shapes)]
        expected = _run_once(reference, _step(case, reference_precision), operands)
        names = [case.operator, *(f"{case.operator}: {name} gradient" for name in case.gradients)]
        step = _step(case, precision, target.info.rewrite)
        yield from _findings(target, step, operands, names, case.variant, [x[0] for x in expected])
    if (count := target.info.replicas) > 1:
        terms = _numbers((count, 501 * count), 0)
        names = ["all-reduce", *(["reduce-scatter, all-gather"] if target.info.sharding else [])]

        def sums(state: Tree, _shared: Tree, _rows: Tree) -> tuple[Tree, Tree]:
            is_own = (jnp.arange(count) == lax.axis_index(AXIS))[:, None]
            own = (state[0] * is_own).sum(axis=0)
            totals = [lax.psum(own, AXIS)]
            if target.info.sharding:
                shard = lax.psum_scatter(own, AXIS, tiled=True)
                totals.append(lax.all_gather(shard, AXIS, tiled=True))
            return state, totals

        expected = [terms.sum(axis=0)] * len(names)
        yield from _findings(target, sums, [terms], names, f"{count} replicas", expected)


def _findings(
    target: Target,
    step: Step,
    operands: list[np.ndarray],
    names: list[str],
    variant: str,
    expected: list[np.ndarray],
) -> list[Finding]:
    try:
        results = _run_once(target, step, operands)
    except Exception as error:  # whatever a new driver raises belongs in the report
        return [Finding(name, variant, None, " ".join(str(error).split())[-200:]) for name in names]
    return [
        Finding(name, variant, max(relative_error(of_replica, wanted) for of_replica in found))
        for name, found, wanted in zip(names, results, expected, strict=True)
    ]


def _numbers(shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns random tenths, which tie in pooling at any precision and use all bits of float32."""
    return np.random.RandomState(seed).randint(-20, 21, shape).astype(np.float32) / 10


def _step(case: Case, precision: Precision, rewrite: Rewrite = operator.call) -> Step:
    def function(*operands: Array) -> Array:
        return rewrite(lambda: case.function(*operands))

    def step(operands: Tree, _shared: Tree, _rows: Tree) -> tuple[Tree, Tree]:
        with matmul_precision(precision):
            result, pull_back = jax.vjp(function, *(x.astype(DTYPES[precision]) for x in operands))
            gradients = pull_back(jnp.asarray(_numbers(result.shape, 9), result.dtype))
        return operands, [x.astype(np.float32) for x in (result, *gradients)]

    return step


def _run_once(target: Target, step: Step, state: list[np.ndarray]) -> list[np.ndarray]:
    """Runs one step on a target, and returns its outputs, each [replicas, ...]."""
    rows = np.zeros((1, target.info.replicas), np.float32)
    program = target.load(step, Signature.of(state, (), rows[0], max_steps=1))
    program.compile()
    program.write(state)
    return [output[0] for output in program.run((), rows)]
