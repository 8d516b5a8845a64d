"""The proof of an import: its graph must compute in JAX what the module does in PyTorch."""

import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ropeway.devices.agreement import relative_error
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
from ropeway.pipelines.training.network import Forward, Network
from ropeway.pipelines.training.state import Arrays, Weights

# Relative errors. Rounding alone can switch a ReLU, which changes some gradients by a percent.
TOLERANCES = {"evaluation": 1e-3, "training": 1e-3, "state": 1e-3, "gradients": 2e-2}
_WHAT = {
    "evaluation": "output in evaluation",
    "training": "output in training",
    "state": "value after a step of",
    "gradients": "gradient of",
}
_FIRST_ROWS = 3
_ROUNDING, _MARGIN = 1e-6, 10  # a relative change of the weights, and how far beyond its effect
_SMALL = 1e-3  # the share of the largest gradient below which one may be all rounding


class _Inexact(UserError):
    """The error for results that differ from PyTorch's."""


def prove(graph: Graph, adapter: Adapter, inputs: Inputs, name: str) -> None:
    """Refuses a graph whose outputs, gradients or statistics are not the module's."""
    state = lively(arrays_of(adapter.module))
    try:
        _compare(graph, adapter, inputs.first(_FIRST_ROWS), state, name)
    except _Inexact:  # batch norm over a few similar examples divides by little more than rounding
        _compare(graph, adapter, inputs, state, name)


def _compare(graph: Graph, adapter: Adapter, inputs: Inputs, state: Arrays, name: str) -> None:
    expected = watching.results(adapter, inputs, state)
    try:
        found = errors(replayed(graph, inputs, state), expected)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        place = "".join(getattr(error, "__notes__", ())[:1])  # where the replay had come to
        raise UserError(
            f"{name} cannot be computed in JAX{place}: {first_line(error)}. "
            "Write that part with other operators."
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
            what = f"{_WHAT[kind]} {array}".strip()
            raise _Inexact(
                f"The import of {name} is not exact: the {what} differs from PyTorch's by "
                f"{size:.1%}. {cause} cannot be exported. Write that part with plain operators."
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

    def compute(weights: Weights, arrays: Arrays) -> Tree:
        def forward(params: Arrays, training: bool) -> Forward:
            def call(model: Imported, x: Tree) -> list[jax.Array]:
                (model.train if training else model.eval)()  # which may draw random numbers too
                return jax.tree.leaves(model(x))

            given = weights._replace(params=params), arrays
            return network.call(call, *given, training=True, randomness=WithoutDropout())

        def total(params: Arrays) -> Tree:
            done = forward(params, training=True)
            sums = ((x * watching.weighting(x.shape)).sum() for x in done.result)
            return sum(sums), (done.result, done.statistics)

        gradients, (outputs, statistics) = jax.grad(total, has_aux=True)(weights.params)
        return forward(weights.params, training=False).result, outputs, gradients, statistics

    with on_host():
        run = jax.jit(compute, compiler_options={"xla_backend_optimization_level": 0})
        evaluation, training, gradients, statistics = jax.device_get(run(weights, inputs.arrays))
    gradients, statistics = (to_torch(weights.arrays | x, network) for x in (gradients, statistics))
    return Results(evaluation, training, gradients, statistics)


def errors(found: Results, expected: Results) -> dict[tuple[str, str], float]:
    """Returns the relative error of each result, by its kind and its array's name."""
    largest = max(map(_typical_size, expected.gradients.values()), default=0)
    each = [
        ((kind, name), _error(ours, theirs, _SMALL * largest if kind == "gradients" else 0))
        for kind, name, ours, theirs in _pairs(found, expected)
        if theirs.size
    ]
    return dict(sorted(each, key=lambda pair: pair[1]))  # of several outputs, the worst stays


def _pairs(found: Results, expected: Results) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """Yields the kind and the name of each expected result, and both its values."""
    for ours, theirs in zip(found.evaluation, expected.evaluation, strict=True):
        yield "evaluation", "", ours, theirs
    for ours, theirs in zip(found.training, expected.training, strict=True):
        yield "training", "", ours, theirs
    for name, theirs in expected.state.items():
        yield "state", name, found.state[name], theirs
    for name, theirs in expected.gradients.items():
        yield "gradients", name, found.gradients[name], theirs


def _error(found: np.ndarray, expected: np.ndarray, least: float) -> float:
    """Returns the relative error, as if the entries had at least the size `least`.

    Entries that are not finite, such as masked logits, only have to be in the same places.
    """
    is_finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(found), is_finite):
        return math.inf
    if not (least or expected[is_finite].any()):
        least = 1  # beside nothing but zeros, the error is absolute
    return relative_error(found[is_finite], expected[is_finite], least * math.sqrt(expected.size))


def _typical_size(x: np.ndarray) -> float:
    """Returns the root mean square, for which what is not finite counts as 0."""
    return float(np.linalg.norm(x[np.isfinite(x)].astype(float))) / math.sqrt(x.size or 1)


def _changed(state: Arrays, change: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Arrays:
    random = np.random.default_rng(0)
    return state | {
        name: np.asarray(change(x, random.standard_normal(x.shape, np.float32)), np.float32)
        for name, x in state.items()
        if x.dtype.kind == "f" and x.size
    }
