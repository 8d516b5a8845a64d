"""Runs a frozen encoder once for each example, in place of once in each epoch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from ropeway.conf.nested import is_users_target
from ropeway.devices.target import Target, Tree
from ropeway.pipelines.assembly.batching import make_trimming
from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.splits import Batch, Split
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.trained.base import Base
from ropeway.pipelines.training.evaluation import Predictor
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.signs import signs_of
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.pipelines.training.vectors import LayerOutputs

if TYPE_CHECKING:
    from ropeway.pipelines.assembly.experiment import Assembly

_MOST_BYTES = 2**31  # the same on every machine, so that a run's rounding does not depend on one


@dataclass(frozen=True, eq=False)
class FrozenEncoders:
    """The layers of an experiment whose output for an example is the same in every step.

    Attributes:
        assembly: The experiment, with room in its examples for those outputs.
        paths: The layers.
    """

    assembly: "Assembly"
    paths: tuple[str, ...] = ()

    @classmethod
    def of(cls, assembly: "Assembly") -> "FrozenEncoders":
        """Finds the layers, and computes nothing yet."""
        data, train = assembly.data, assembly.experiment.train
        is_worthwhile = 2 * assembly.total_steps * train.batch_size > len(data.train)
        is_plain = assembly.blueprint.task.target in BUILT_IN.values() and not assembly.augmentation
        if not (assembly.trainable.frozen and is_worthwhile and is_plain):
            return cls(assembly)
        widths = assembly.cached("networks", "steady layers", lambda: _steady_layers(assembly))
        parts = {split.examples for split in data.splits.values()}
        if not 0 < 4 * sum(widths.values()) * sum(map(len, parts)) <= _MOST_BYTES:
            return cls(assembly)

        def with_room(examples: Examples) -> Examples:
            known = {path: np.zeros((len(examples), x), np.float32) for path, x in widths.items()}
            return replace(examples, known=known)

        roomy = {examples: with_room(examples) for examples in parts}
        splits = {name: replace(x, examples=roomy[x.examples]) for name, x in data.splits.items()}
        return cls(replace(assembly, data=data.with_splits(splits)), tuple(widths))

    def compute(self, target: Target, weights: Weights) -> None:
        """Fills in the outputs of every split. A sweep's trials share them."""
        assembly, splits = self.assembly, self.assembly.data.splits
        frozen = Base.among(weights, assembly.trainable.frozen).sha256

        def plain(split: Split) -> Split:
            return replace(split, examples=replace(split.examples, known={}))

        def outputs() -> dict[str, Arrays]:
            sample, size = plain(splits["train"]), assembly.experiment.train.microbatch_size
            task, trimming = LayerOutputs(self.paths), make_trimming(assembly)
            predictor = Predictor(task, target, assembly.network, sample, size, trimming=trimming)
            return {name: predictor(weights, plain(x)) for name, x in splits.items() if x}

        for name, found in assembly.cached("features", (frozen, id(target)), outputs).items():
            for path, values in found.items():
                splits[name].examples.known[path][splits[name].rows] = values


def _steady_layers(assembly: "Assembly") -> dict[str, int]:
    """Returns the width of each outermost frozen module that makes a vector of the inputs alone."""
    network, frozen, summary = assembly.network, assembly.trainable.frozen, assembly.summary
    changing = network.shapes.arrays.keys() - frozen
    changing |= network.shapes.statistics.keys() - {*network.batch_statistics}
    outputs, found = {x.path: x.output_shape for x in summary.layers}, dict[str, int]()
    for path in () if summary.sown else sorted(network.frozen_modules(frozen - changing)):
        is_inside = any(path.startswith(f"{outer}.") for outer in found)
        is_a_vector = len(outputs.get(path, ())) == 1 and f"{path}#2" not in outputs
        if is_a_vector and not is_inside and _is_steady(assembly, path):
            found[path] = outputs[path][0]
    return found


def _is_steady(assembly: "Assembly", path: str) -> bool:
    """Returns whether a layer's output depends on no trained array, chance or other example."""
    network, frozen = assembly.network, assembly.trainable.frozen
    example = assembly.data.train.take(np.zeros(1, int))

    def output(weights: Weights, batch: Batch, randomness: Randomness, mode: bool = True) -> Tree:
        options = {"training": mode, "randomness": randomness, "frozen": frozen}
        forward = network.call(lambda model, x: model(x), weights, batch["inputs"], **options)  # type: ignore[arg-type]
        return forward.activations.get(path)

    def traced(*, training: bool) -> tuple[object, bool]:
        def of_changing(changing: Tree, fixed: Arrays, batch: Batch) -> Tree:
            weights = network.shapes.with_values(fixed | changing[0])
            return output(weights, batch, Randomness(changing[1]), training)

        arrays = network.shapes.arrays
        changing = assembly.trainable.select(arrays), jax.eval_shape(jax.random.key, 0)
        whole = jax.make_jaxpr(of_changing)(changing, {k: arrays[k] for k in frozen}, example)
        jaxpr, are_used = dce_jaxpr(whole.jaxpr, [True] * len(whole.out_avals))
        return jaxpr, any(are_used[: len(jax.tree.leaves(changing))])

    jaxpr, varies = traced(training=True)
    if varies or not is_users_target(assembly.blueprint.model.target):
        return not varies
    is_the_same_in_evaluation = str(jaxpr) == str(traced(training=False)[0])
    return is_the_same_in_evaluation and not signs_of(output, network.shapes, example).may_mix
