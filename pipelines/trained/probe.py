"""The evidence that weights and code belong together: what they computed for some fixed noise.

The noise follows from the data's statistics, so a probe holds none of the user's examples. It is
computed on the host in fp32, whatever the device and the precision of the run.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from ropeway.devices.agreement import TOLERANCES, relative_error
from ropeway.devices.target import Tree, on_host
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.tasks.decoding import capacity_for
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.training.evaluation import predict
from ropeway.pipelines.training.losses import compute_losses
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Weights
from ropeway.pipelines.training.teachers import Lesson
from ropeway.ranges import Precision

# Each example's standard deviation, relative to the data's. A wide one reaches a clip or a ReLU6.
_SPREADS = (0.25, 1.0, 1.0, 4.0)
ROWS = len(_SPREADS)
_SKETCH_SIZE = 32
_NEAR_TIES = 0.05  # the relative error in integers, of which rounding may flip a few
_MOST_RANGES = 256  # an array with more columns has one range for all

Ranges = dict[str, tuple[list[float], list[float]]]  # by field: each column's least and greatest


@dataclass(frozen=True)
class Labels:
    """The shape and the type of one example's labels."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Sketch:
    """A few signed sums of an array's values. Two are about as far apart as their arrays."""

    shape: tuple[int, ...]
    sums: tuple[float, ...]
    is_integer: bool

    @classmethod
    def of(cls, array: np.ndarray) -> "Sketch":
        values = np.nan_to_num(np.ravel(array).astype(np.float32), posinf=0, neginf=0)
        values = np.pad(values, (0, -len(values) % _SKETCH_SIZE))
        values *= 2 * np.random.RandomState(0).randint(2, size=len(values), dtype=np.int8) - 1
        sums = values.reshape(-1, _SKETCH_SIZE).sum(axis=0, dtype=np.float64)
        return cls(array.shape, tuple(sums.tolist()), array.dtype.kind in "biu")

    def agrees_with(self, other: "Sketch", tolerance: float) -> bool:
        error = relative_error(np.array(other.sums), np.array(self.sums))
        return self.shape == other.shape and error <= (_NEAR_TIES if self.is_integer else tolerance)


@dataclass(frozen=True)
class Probe:
    """A sketch of each result: the model's outputs, and an own task's predictions and losses."""

    results: dict[str, dict[str, Sketch]]  # by the kind of result, and then by the array's path
    labels: Labels | None
    ranges: Ranges = field(default_factory=dict)  # of the inputs that are not standardised

    def of_model(self) -> "Probe":
        """Returns the part for the model: its outputs, or what a task got from its methods."""
        kinds = [x for x in ("outputs", "predictions", "losses") if x in self.results]
        return replace(self, results={kind: self.results[kind] for kind in kinds[:1]})

    def of_task(self, *, with_loss: bool) -> "Probe":
        """Returns the part for the task. The loss itself may be left out of its entries."""
        results = {kind: x for kind, x in self.results.items() if kind != "outputs"}
        if "losses" in results and not with_loss:
            entries = results["losses"].items()
            results["losses"] = {path: x for path, x in entries if "['loss']" not in path}
        return replace(self, results=results)

    def difference(
        self, prober: "Prober", weights: Weights, precision: Precision = "fp32"
    ) -> str | None:
        """Returns the first kind of result that today's code computes otherwise, or None."""
        for kind, stored in self.results.items():
            if not agree(stored, prober.sketches(kind, weights, self), TOLERANCES[precision]):
                return kind
        return None


class Prober:
    """Computes the probes of one blueprint. It compiles each function once, for any weights."""

    def __init__(self, blueprint: Blueprint, network: Network | None = None) -> None:
        if network is None or network.precision != "fp32":
            network = blueprint.make_network("fp32")
        functions: dict[str, Callable[[Weights, Batch], Tree]] = {
            "outputs": lambda weights, batch: network.apply(weights, batch["inputs"])
        }
        self._schema = blueprint.schema
        self._tokens: int | None = None  # how many of a window's are probed
        if blueprint.task.target not in BUILT_IN.values():
            lesson = Lesson(blueprint.total_steps, blueprint.total_steps, teachers=None)
            functions["predictions"] = lambda weights, batch: predict(
                network, blueprint.make_task(), weights, batch["inputs"]
            )
            functions["losses"] = lambda weights, batch: (
                compute_losses(network, blueprint.make_task(), weights, batch, lesson=lesson).result
            )
        elif blueprint.schema.language:  # a large model would take minutes over a whole window
            window = noise(blueprint.schema).shape[1]
            self._tokens = capacity_for(network.structure, window, longest=1)
        unoptimised = {"xla_backend_optimization_level": 0}  # as each runs only a few times
        self._functions = {
            kind: jax.jit(function, compiler_options=unoptimised)
            for kind, function in functions.items()
        }

    def probe(self, weights: Weights, sample: Batch) -> Probe:
        """Returns the probe of some weights. `sample` gives the ranges and the labels' type."""
        given = sample.get("labels")
        labels = None if given is None else Labels(given.shape[1:], given.dtype.name)
        probe = Probe({}, labels, _ranges(self._schema, sample))
        for kind in self._functions:
            # A model need not take the inputs alone, and a task need not predict.
            with suppress(Exception):
                probe.results[kind] = self.sketches(kind, weights, probe)
        return probe

    def sketches(self, kind: str, weights: Weights, like: Probe) -> dict[str, Sketch]:
        """Computes one kind of result for a probe's noise."""
        inputs, labels = noise(self._schema, like.ranges), like.labels
        batch = {"inputs": inputs[:, : self._tokens] if self._tokens else inputs}
        if labels:
            values = np.random.RandomState(1).uniform(0, 2, (ROWS, *labels.shape))
            is_amount = np.dtype(labels.dtype).kind == "f"
            batch["labels"] = (values / 2 if is_amount else values // 1).astype(labels.dtype)
        with on_host():
            return sketches_of(self._functions[kind](weights, batch))


def sketches_of(results: Tree) -> dict[str, Sketch]:
    """Returns the sketch of each array in a tree, by its path."""
    leaves = jax.tree.leaves_with_path(results)
    return {jax.tree_util.keystr(path): Sketch.of(np.asarray(x)) for path, x in leaves}


def agree(stored: dict[str, Sketch], found: dict[str, Sketch], tolerance: float) -> bool:
    """Returns whether each stored result is found again. Further results make no difference."""
    return all(k in found and x.agrees_with(found[k], tolerance) for k, x in stored.items())


def noise(schema: Schema, ranges: Ranges | None = None) -> Tree:
    """Returns stored inputs [ROWS, ...] that are like the training data, the same every time."""
    fields = {
        name: _noise_like(like, (ranges or {}).get(name))
        for name, like in fields_of(schema.preprocessing).items()
    }
    return fields if isinstance(schema.preprocessing, dict) else fields["inputs"]


def _ranges(schema: Schema, sample: Batch) -> Ranges:
    """Returns the ranges of the inputs that have neither moments nor bounds."""
    ranges = {}
    for name, like in fields_of(schema.preprocessing).items():
        if like.kind == "tokens" and not like.bounds:
            values = np.nan_to_num(fields_of(sample["inputs"])[name].astype(np.float64))
            has_columns = values.ndim > 1 and values.shape[-1] <= _MOST_RANGES
            values = values.reshape(-1, values.shape[-1] if has_columns else 1)
            ranges[name] = values.min(axis=0).tolist(), values.max(axis=0).tolist()
    return ranges


def _noise_like(
    like: Preprocessing, measured: tuple[list[float], list[float]] | None
) -> np.ndarray:
    shape, random = (ROWS, *like.stored_shape), np.random.RandomState(0)
    if like.kind == "tokens" and (bounds := like.bounds or measured):
        (low, high), is_whole = np.array(bounds), np.dtype(like.dtype).kind != "f"
        values = random.uniform(low, high + is_whole, shape)
        return (np.floor(values) if is_whole else values).astype(like.dtype)
    if np.dtype(like.dtype).kind != "f":  # 0 and 1 are valid as tokens and as masks
        return (random.uniform(size=shape) < 0.8).astype(like.dtype)
    has_same_axes = like.stored_shape[-1:] == like.input_shape[-1:]
    mean, std = (
        like.along_features(x) if has_same_axes else np.mean(x) for x in (like.mean, like.std)
    )
    values = random.normal(size=shape) * np.reshape(_SPREADS, (ROWS,) + (1,) * (len(shape) - 1))
    values[1] = np.abs(values[1])  # for a model that takes roots or logarithms
    return ((mean + std * values) * like.max_value).astype(np.float32)
