"""The proof of an import: its graph must compute in JAX what the module does in PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ropeway.devices.target import Tree, on_host
from ropeway.errors import UserError
from ropeway.models.pytorch import watching
from ropeway.models.pytorch.adapter import Adapter, Inputs, first_line
from ropeway.models.pytorch.exporting import arrays_of
from ropeway.models.pytorch.graph import Graph
from ropeway.models.pytorch.module import Imported
from ropeway.models.pytorch.watching import Results
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.trained.torch_layout import from_torch, to_torch
from ropeway.pipelines.training.mixing import WithoutDropout
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays

# Relative errors. Rounding alone can switch a ReLU, which changes some gradients by a percent.
TOLERANCES = {"evaluation": 1e-3, "training": 1e-3, "state": 1e-3, "gradients": 2e-2}
_WHAT = {
    "evaluation": "output in evaluation",
    "training": "output in training",
    "state": "value after a step of",
    "gradients": "gradient of",
}
FEW_ROWS = 3
_ROUNDING, _MARGIN = 1e-6, 10  # a relative change of the weights, and how far beyond its effect
_SMALL = 1e-3  # the share of the largest gradient below which one may be all rounding


class _Inexact(UserError):
    """The error for results that differ from PyTorch's."""


def prove(graph: Graph, adapter: Adapter, inputs: Inputs, name: str) -> None:
    """Refuses a graph whose outputs, gradients or statistics are not the module's."""
    state = lively(arrays_of(adapter.module))
    try:
        _compare(graph, adapter, inputs.first(FEW_ROWS), state, name)
    except _Inexact:  # batch norm over a few similar examples divides by little more than rounding
        _compare(graph, adapter, inputs, state, name)


def _compare(graph: Graph, adapter: Adapter, inputs: Inputs, state: Arrays, name: str) -> None:
    expected = watching.results(adapter, inputs, state)
    try:
        found = errors(replayed(graph, inputs, state), expected)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise UserError(
            f"{name} cannot be computed in JAX{''.join(getattr(error, '__notes__', ())[:1])}: "
            f"{first_line(error)}. Write that part with other operators."
        ) from error
    found = {key: x for key, x in found.items() if not x <= TOLERANCES[key[0]]}
    if not found:
        return
    # A deep network at its start, with batch norm on three examples, magnifies rounding.
    shaken = _changed(state, lambda x, noise: x * (1 + _ROUNDING * noise))
    rounding = errors(watching.results(adapter, inputs, shaken), expected)
    for (kind, array), size in reversed(found.items()):
        if not size <= _MARGIN * rounding[kind, array]:
            cause = "A custom backward or a hook" if kind == "gradients" else "Hidden state"
            raise _Inexact(
                f"The import of {name} is not exact: the {f'{_WHAT[kind]} {array}'.strip()} "
                f"differs from PyTorch's by {size:.1%}. {cause} cannot be exported. "
                "Write that part with plain operators."
            )


def lively(state: Arrays) -> Arrays:
    """Adds noise to arrays of one value, as a scale of 0 would hide all that comes before it."""

    def change(x: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return x if np.ptp(x) else x + noise * 0.1 / (x.size / max(x.shape, default=1)) ** 0.5

    return _changed(state, change)


def replayed(graph: Graph, inputs: Inputs, state: Arrays) -> Results:
    """Returns what JAX computes from the graph, as `watching.results` does for PyTorch."""
    unchanged = {k: Preprocessing((), (), kind="tokens") for k in inputs.arrays}
    network = Network(lambda rngs: Imported(graph, rngs), unchanged)
    weights = network.shapes.with_values(from_torch(state, network))

    def compute(weights: Tree, arrays: Tree) -> Tree:
        def forward(params: Arrays, training: bool) -> Any:
            def call(model: Any, x: Tree) -> Tree:
                (model.train if training else model.eval)()  # which may draw random numbers too
                return jax.tree.leaves(model(x))

            given = weights._replace(params=params), arrays
            return network.call(call, *given, training=True, randomness=WithoutDropout())

        def total(params: Arrays) -> Tree:
            outputs, _, statistics, *_ = forward(params, training=True)
            sums = ((x * watching.weighting(x.shape)).sum() for x in outputs)
            return sum(sums), (outputs, statistics)

        gradients, (outputs, statistics) = jax.grad(total, has_aux=True)(weights.params)
        return forward(weights.params, training=False).result, outputs, gradients, statistics

    with on_host():
        run = jax.jit(compute, compiler_options={"xla_backend_optimization_level": 0})
        evaluation, training, gradients, statistics = jax.device_get(run(weights, inputs.arrays))
    gradients, statistics = (to_torch(weights.arrays | x, network) for x in (gradients, statistics))
    return Results(evaluation, training, gradients, statistics)


def errors(found: Results, expected: Results) -> dict[tuple[str, str], float]:
    """Returns the relative error of each result, by its kind and its array's name."""

    def size(x: np.ndarray) -> float:
        return float(np.sqrt(np.mean(np.square(np.nan_to_num(x, posinf=0, neginf=0), dtype=float))))

    def pairs() -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
        for kind in "evaluation", "training":
            for ours, theirs in zip(getattr(found, kind), getattr(expected, kind), strict=True):
                yield kind, "", ours, theirs
        for kind in "state", "gradients":
            for name, x in getattr(expected, kind).items():
                yield kind, name, getattr(found, kind)[name], x

    def error(kind: str, ours: np.ndarray, theirs: np.ndarray) -> float:
        if ours.shape != theirs.shape or (np.isfinite(ours) != np.isfinite(theirs)).any():
            return np.inf
        least = floor if kind == "gradients" else 0
        return size(np.subtract(ours, theirs, dtype=float)) / (max(size(theirs), least) or 1)

    floor = _SMALL * max((size(x) for x in expected.gradients.values() if x.size), default=0)
    with np.errstate(invalid="ignore"):
        each = [((kind, name), error(kind, *both)) for kind, name, *both in pairs() if both[1].size]
    return dict(sorted(each, key=lambda pair: pair[1]))  # of several outputs, the worst stays


def _changed(state: Arrays, change: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Arrays:
    random = np.random.default_rng(0)
    return state | {
        name: np.asarray(change(x, random.standard_normal(x.shape, np.float32)), np.float32)
        for name, x in state.items()
        if x.dtype.kind == "f" and x.size
    }
