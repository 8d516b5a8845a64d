"""Runs a frozen encoder once for each example, in place of once in each epoch."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from ropeway.devices.target import Target, Tree
from ropeway.pipelines.assembly.batching import make_trimming
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.data.fields.values import fields_of
from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.trained.base import Base
from ropeway.pipelines.training.evaluation import Predictor
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.signs import signs_of
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.pipelines.training.vectors import LayerOutputs

_MOST_BYTES = 2**31  # the same on every machine, so that a run's rounding does not depend on one


class _Steady(NamedTuple):
    width: int
    reads_text: bool


@dataclass(frozen=True, eq=False)
class FrozenEncoders:
    """The layers of an experiment whose output for an example is the same in every step.

    Attributes:
        plain: The experiment.
        assembly: The same, with room in its examples for those outputs.
        paths: The layers.
    """

    plain: Assembly
    assembly: Assembly
    paths: tuple[str, ...] = ()

    @classmethod
    def of(cls, assembly: Assembly) -> "FrozenEncoders":
        """Finds the layers, and computes nothing yet."""
        data, train = assembly.data, assembly.experiment.train
        is_worthwhile = 2 * assembly.total_steps * train.batch_size > len(data.train)
        is_plain = assembly.blueprint.task.target in BUILT_IN.values()
        is_plain &= not (assembly.augmentation or data.train.examples.is_random)
        if not (assembly.start.trainable.frozen and is_worthwhile and is_plain):
            return cls(assembly, assembly)
        layers = assembly.cached("networks", "steady layers", lambda: _steady_layers(assembly))
        widths = {path: layer.width for path, layer in layers.items()}
        reads_text = any(layer.reads_text for layer in layers.values())
        parts = {split.examples for split in data.splits.values()}
        if not 0 < 4 * sum(widths.values()) * sum(map(len, parts)) <= _MOST_BYTES:
            return cls(assembly, assembly)

        def with_room(examples: Examples) -> Examples:
            known = {path: np.zeros((len(examples), x), np.float32) for path, x in widths.items()}
            # A text that no step reads any more need not be batched by its length.
            return replace(examples, known=known, lengths=None if reads_text else examples.lengths)

        roomy = {examples: with_room(examples) for examples in parts}
        splits = {name: replace(x, examples=roomy[x.examples]) for name, x in data.splits.items()}
        return cls(assembly, replace(assembly, data=data.with_splits(splits)), tuple(widths))

    def compute(self, target: Target, weights: Weights) -> None:
        """Fills in the outputs of every split. A sweep's trials share them."""
        plain, splits = self.plain, self.assembly.data.splits
        frozen = Base.among(weights, plain.start.trainable.frozen).sha256

        def outputs() -> dict[str, Arrays]:
            given = target, plain.network, plain.data.train, plain.experiment.train.microbatch_size
            predictor = Predictor(LayerOutputs(self.paths), *given, trimming=make_trimming(plain))
            return {name: predictor(weights, x) for name, x in plain.data.splits.items() if x}

        for name, found in plain.cached("features", (frozen, id(target)), outputs).items():
            for path, values in found.items():
                splits[name].examples.known[path][splits[name].rows] = values


def _steady_layers(assembly: Assembly) -> dict[str, _Steady]:
    """Returns the outermost frozen modules that each make a vector of the inputs alone."""
    network, summary, text = assembly.network, assembly.summary, assembly.blueprint.schema.text
    modules = network.frozen_modules(assembly.start.trainable.frozen - network.own_statistics)
    outputs, found = {x.path: x.output_shape for x in summary.layers}, dict[str, _Steady]()
    for path in () if summary.sown else sorted(modules):
        is_inside = any(path.startswith(f"{outer}.") for outer in found)
        is_a_vector = len(outputs.get(path, ())) == 1 and f"{path}#2" not in outputs
        if is_a_vector and not is_inside and (read := _sole_inputs(assembly, path)):
            found[path] = _Steady(outputs[path][0], bool(text and {text.name, "inputs"} & read))
    return found


def _sole_inputs(assembly: Assembly, path: str) -> set[str]:
    """Returns the inputs that a layer's output follows from, if it follows from nothing else.

    It must depend on no trained array, random number or other example.
    """
    network, frozen = assembly.network, assembly.start.trainable.frozen
    example, arrays = assembly.data.train.take(np.zeros(1, int)), network.shapes.arrays
    changing = assembly.start.trainable.select(arrays), jax.eval_shape(jax.random.key, 0)

    def output(weights: Weights, batch: Batch, randomness: Randomness, mode: bool = True) -> Tree:
        options: dict[str, Any] = {"training": mode, "randomness": randomness, "frozen": frozen}
        forward = network.call(lambda model, x: model(x), weights, batch["inputs"], **options)
        return forward.activations.get(path)

    def traced(*, training: bool) -> tuple[object, list[bool]]:
        def function(inputs: Tree, changing: Tree, fixed: Arrays) -> Tree:
            weights = network.shapes.with_values(fixed | changing[0])
            return output(weights, {"inputs": inputs}, Randomness(changing[1]), training)

        whole = jax.make_jaxpr(function)(
            example["inputs"], changing, {k: arrays[k] for k in frozen}
        )
        return dce_jaxpr(whole.jaxpr, [True] * len(whole.out_avals))

    (jaxpr, are_used), names = traced(training=True), [*fields_of(example["inputs"])]
    varies = any(are_used[len(names) :][: len(jax.tree.leaves(changing))])
    if not varies and assembly.blueprint.has_foreign_model:
        differs_in_evaluation = str(jaxpr) != str(traced(training=False)[0])
        varies = differs_in_evaluation or signs_of(output, network.shapes, example).may_mix
    return set() if varies else {*itertools.compress(names, are_used)}
