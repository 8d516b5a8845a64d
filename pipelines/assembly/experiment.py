"""`Assembly`, which makes all the objects of one experiment and keeps them."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import jax
import numpy as np

from ropeway.conf.build import bind_function, build, locate, parameters
from ropeway.conf.nested import is_users_target
from ropeway.conf.schema import Experiment
from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Target, require_precision, size_in_bytes
from ropeway.models.pytorch.graph import Graph
from ropeway.models.pytorch.module import groups_of, names_of
from ropeway.pipelines.assembly.batching import (
    make_augmentation,
    make_batches,
    make_trimming,
    packs,
)
from ropeway.pipelines.assembly.division import needs_whole_batches, require_exact
from ropeway.pipelines.assembly.factories import (
    check_task_settings,
    make_schedule,
    measured_facts,
    resolve_lora,
    resolve_task,
    task_class,
)
from ropeway.pipelines.assembly.fingerprint import step_fingerprint
from ropeway.pipelines.assembly.footprint import Footprint
from ropeway.pipelines.assembly.held_out import HeldOut, held_out
from ropeway.pipelines.assembly.importing import (
    Importer,
    as_prepared,
    is_pytorch,
    with_graph,
    without_guesses,
)
from ropeway.pipelines.assembly.steps import make_step
from ropeway.pipelines.assembly.teaching import make_teachers
from ropeway.pipelines.data import debugging
from ropeway.pipelines.data.augmentation import Augmentation
from ropeway.pipelines.data.fitting import encoded, encoded_for, fit_schema, reading_like
from ropeway.pipelines.data.loading import read_dataset
from ropeway.pipelines.data.packing import PackedSplit
from ropeway.pipelines.data.refusing import refusing
from ropeway.pipelines.data.seen import Seen
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.system.array_files import IN_MEMORY, Staging
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.tasks.task import Facts, Task
from ropeway.pipelines.tracking import identity
from ropeway.pipelines.tracking.goal import Goal, check_metric, usual_direction
from ropeway.pipelines.trained import adapters, architecture
from ropeway.pipelines.trained.base import NO_BASE, Base
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.pretrained import Pretrained
from ropeway.pipelines.trained.probe import Prober
from ropeway.pipelines.trained.torch_layout import from_torch
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.evaluation import Evaluator, Predictor
from ropeway.pipelines.training.losses import arguments_of
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.plateau import PlateauRule
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.training.schedules import Plateau
from ropeway.pipelines.training.scoring import Scorer
from ropeway.pipelines.training.state import Arrays, TrainState, Weights
from ropeway.pipelines.training.step import TrainStep
from ropeway.pipelines.training.summary import Summary, summarise
from ropeway.pipelines.training.teachers import Lesson, Teacher
from ropeway.pipelines.training.trainable import Trainable

_SAMPLED_EXAMPLES = 64  # for the ranges of a probe's noise
_MEASURED_VALUES = 2**22  # of one input, for the layers that measure it
_LARGEST_PROBED = 2**27  # bytes of weights
Loadable = TypeVar("Loadable")
Pass = TypeVar("Pass", Evaluator, Predictor)


@dataclass(frozen=True, eq=False)
class Assembly:
    """The objects of one experiment. Each is made when it is first needed.

    The slow ones come from `cache`, so a worker makes them once for all the trials that share them.
    """

    experiment: Experiment
    data: Dataset
    trained: Trained | None = None  # it brings its own model, task and preprocessing
    pretrained: Pretrained | None = None
    cache: Cache = field(default_factory=Cache)
    calibration: Facts = field(default_factory=dict)
    held_out: HeldOut = field(default_factory=HeldOut)
    taught_by: Mapping[str, Trained] = field(default_factory=dict)  # teachers that are other models
    began_with: Pretrained | None = None  # what `trained` started from, if a teacher needs it
    graph: Graph | None = None  # of the PyTorch module with which a resumed run began

    @classmethod
    @refusing()
    def load(
        cls,
        experiment: Experiment,
        trained: Trained | None = None,
        pretrained: Pretrained | None = None,
        cache: Cache | None = None,
        taught_by: Mapping[str, Trained] | None = None,
        *,
        is_new: bool = False,
        graph: Graph | None = None,
    ) -> "Assembly":
        """Reads the data as the task and any given weights need it.

        What those weights or a teacher have trained on is kept out of the splits that score them,
        unless the user says that the data `is_new`.
        """
        cache, dataset = cache or Cache(), experiment.dataset
        if pretrained and not trained:
            pretrained = without_guesses(pretrained, experiment.model, graph)
        began_with, pretrained = (pretrained, None) if trained else (None, pretrained)
        schema = trained.blueprint.schema if trained else pretrained.schema if pretrained else None
        if schema:
            dataset = reading_like(schema, dataset, is_final=bool(trained))
        label_kind = task_class(trained.blueprint.task if trained else experiment.task).label_kind
        read = partial(read_dataset, label_kind=label_kind, cache=cache, trained_with=schema)
        data, outcome = read(dataset), HeldOut()
        if trained:
            data = encoded_for(data, trained.blueprint.schema)
        given = [(x, schema) for x in (trained or pretrained,) if x and schema]
        given += [(x, x.blueprint.schema) for x in (taught_by or {}).values() if not trained]
        for weights, like in () if is_new else given:
            if weights.seen:
                # Images are known by their pixels, so they are also read at the size that was seen.
                is_resized = "fit" in dataset.options and not trained
                as_trained = (
                    read(reading_like(like, dataset, is_final=True)) if is_resized else data
                )
                data, found = held_out(
                    data,
                    as_trained,
                    weights.seen,
                    weights.origin,
                    not trained,
                    is_alone=sum(bool(x.seen) for x, _ in given) == 1,
                )
                outcome = outcome.merged(found)
        are_tensors = data.source.train.are_tensors and not trained
        if are_tensors and (graph or is_pytorch(experiment.model.architecture, data.source.schema)):
            dataset, data = as_prepared(dataset, data, schema)
        if not trained:
            fit = partial(fit_schema, data, dataset, schema, remeasures=experiment.train.remeasure)
            key = digest([data.part_hashes, data.source.description, repr(fit.args[1:])])
            data = encoded(data, cache.get("schemas", (key, experiment.train.remeasure), fit))
        experiment = experiment.model_copy(update={"dataset": dataset})
        data = debugging.cut_down(data, experiment.debug, experiment.train.batch_size)
        others = outcome, taught_by or {}, began_with, graph
        return cls(experiment, data, trained, pretrained, cache, {}, *others)

    def with_train(self, **changes: Any) -> "Assembly":
        """Returns a copy with some `train` settings changed."""
        train = self.experiment.train.model_copy(update=changes)
        return replace(self, experiment=self.experiment.model_copy(update={"train": train}))

    def without_accumulation(self) -> "Assembly":
        """Returns a copy whose batch is one microbatch of this one."""
        return self.with_train(batch_size=self.experiment.train.microbatch_size, accumulate=1)

    @cached_property
    def blueprint(self) -> Blueprint:
        """The description of the model, its inputs and its task that is stored with the weights."""
        measured = self.cached("networks", "blueprint", self._measured_blueprint)
        return replace(measured, facts=measured.facts | self.calibration)

    @cached_property
    def task(self) -> Task:
        experiment = self.experiment
        task = self.blueprint.make_task(
            objective=bind_function(experiment.objective, "objective", "logits", "targets"),
            class_weights=experiment.train.class_weights,
        )
        takes = {*parameters(self.blueprint.task, "task"), *arguments_of(task)}
        check_task_settings(experiment, self.task_name, takes, self.data.source)
        return task

    @property
    def task_name(self) -> str:
        target = self.blueprint.task.target
        return {x: name for name, x in BUILT_IN.items()}.get(target, target)

    @cached_property
    def network(self) -> Network:
        train, make = self.experiment.train, self.blueprint.make_network
        make = partial(make, train.precision, sync_batch_norm=train.sync_batch_norm)
        return self.cached("networks", "network", make)

    @cached_property
    def summary(self) -> Summary:
        size = self.experiment.train.microbatch_size
        example = self.data.train.take(np.zeros(1, int))
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), example)
        make = partial(summarise, self.network, self.task, batch, self.lesson)
        return self.cached("networks", "summary", make)

    @cached_property
    def teachers(self) -> dict[str, Teacher]:
        return self.cached("networks", "teachers", lambda: make_teachers(self))

    @property
    def teacher_tags(self) -> dict[str, str]:
        """The tags that say which models taught a run."""
        facts = {
            name: {"origin": x.origin, "sha256": x.sha256} for name, x in self.taught_by.items()
        }
        return {f"teachers.{name}.{k}": x for name in facts for k, x in facts[name].items()}

    @property
    def lesson(self) -> Lesson:
        """What a task is given in evaluation."""
        return Lesson(
            self.blueprint.total_steps, self.blueprint.total_steps, teachers=self.teachers
        )

    @property
    def keeps_last(self) -> bool:
        """Whether the last weights are kept. A sum of losses that compete could not choose any."""
        train, is_a_sum = self.experiment.train, self.task.turns and self.goal.monitor == "loss"
        return (train.keep or ("last" if is_a_sum else self.task.keep)) == "last"

    @cached_property
    def goal(self) -> Goal:
        directions = {name: usual_direction(name) for name in self.summary.means}
        directions |= self.task.directions
        directions |= {name: metric.best for name, metric in self.experiment.metrics.items()}
        headline = next(iter(self.task.directions), "loss")
        monitor = self.experiment.train.monitor or headline
        check_metric("train.monitor", monitor, directions)
        return Goal(monitor, headline, directions)

    @cached_property
    def plateau(self) -> PlateauRule | None:
        """The rule of `schedule=plateau`, which only the loop can follow."""
        if locate(self.experiment.schedule, "schedule") is not Plateau:
            return None
        schedule = build(self.experiment.schedule, "schedule")
        direction = check_metric("schedule.monitor", schedule.monitor, self.goal.directions)
        return PlateauRule(direction=direction, **vars(schedule))

    def weights(self, staging: Staging = IN_MEMORY) -> Weights:
        """Returns the trained weights, or else any pretrained ones with the rest at random."""
        if self.trained:
            return self.trained.weights(self.network)
        return self.initial_weights(staging)

    def initial_weights(self, staging: Staging = IN_MEMORY) -> Weights:
        """Returns the weights that training begins or began with."""
        start = replace(self, pretrained=self.began_with) if self.trained else self
        sample = partial(self.data.train.sample.some_inputs, most_values=_MEASURED_VALUES)
        given = self.cached("networks", "measured", partial(self.network.measured, sample))
        if self.blueprint.graph:
            importer = Importer(
                self.blueprint, self.experiment.model, start.pretrained, self.data.train
            )
            given = from_torch(importer.initial_state(self.experiment.seed), self.network)
        given = given | start.given_weights
        return self.network.initial_weights(self.experiment.seed, given, staging)

    @cached_property
    def trainable(self) -> Trainable:
        model, shapes = self.experiment.model, self.network.shapes
        fixed, groups = self.base_names, None
        if graph := self.blueprint.graph:
            names = names_of(graph)
            fixed |= {names[name] for name, x in graph.arrays.items() if x.role == "frozen"}
            groups = groups_of(graph, shapes.arrays)
        return Trainable.matching(shapes, model.freeze or (), model.lr_scale or {}, fixed, groups)

    @property
    def given_names(self) -> set[str]:
        """The names of the arrays that start from pretrained weights."""
        if (graph := self.blueprint.graph) and graph.loaded is not None and self.pretrained:
            return {names_of(graph)[name] for name in graph.loaded}
        return {*self.given_weights}

    @cached_property
    def given_weights(self) -> Arrays:
        """The pretrained weights that fit this network, unless their own library loads them."""
        if not self.pretrained or ((graph := self.blueprint.graph) and graph.loaded is not None):
            return {}
        blueprint = replace(self.blueprint, lora=None)
        plain = blueprint.make_network("fp32") if self.blueprint.lora else self.network
        keeps_its_head = blueprint.schema.language
        head = set() if keeps_its_head else blueprint.head_of(plain)
        names = blueprint.schema.output_names
        return self.pretrained.fitted_to(plain, blueprint.model.target, head, names)

    @property
    def has_new_head(self) -> bool:
        """Whether any weights start at random, other than adapters, which change no output."""
        new = self.network.shapes.arrays.keys() - self.given_names
        return not all(map(adapters.is_adapter, new))

    @cached_property
    def base_names(self) -> frozenset[str]:
        """The names of the arrays that stay frozen under LoRA. A new head is not among them."""
        if self.trained:
            return self.trained.base_names
        if not self.blueprint.lora:
            return frozenset()
        names = {*self.network.shapes.params, *self.network.batch_statistics}
        if self.pretrained:
            names &= self.given_names
        elif graph := self.blueprint.graph:  # whose constructor may have loaded all but the head
            names -= {names_of(graph)[name] for name in graph.head}
        return frozenset(name for name in names if not adapters.is_adapter(name))

    @cached_property
    def base(self) -> Base:
        return Base.among(self.weights(), self.base_names) if self.base_names else NO_BASE

    def as_trained(self, weights: Weights, origin: str) -> Trained:
        """Returns the model that training on this data has made, with the evidence of it."""
        blueprint, earlier = self.blueprint, self.pretrained.seen if self.pretrained else None
        name = "prober", json.dumps(self.calibration)
        probe, parts = (
            None,
            [blueprint.task] if blueprint.graph else [blueprint.model, blueprint.task],
        )
        # A probe takes a copy of the model on the host, and only the user's code can be edited.
        if size_in_bytes(weights) < _LARGEST_PROBED or any(
            is_users_target(x.target) for x in parts
        ):
            prober = self.cached("models", name, lambda: Prober(blueprint, self.network))
            sample = np.linspace(0, len(self.data.train) - 1, _SAMPLED_EXAMPLES, dtype=int)
            probe = prober.probe(weights, self.data.train.take(sample))
        seen = self.cached("models", "seen", lambda: Seen.of(self.data, earlier))
        return Trained(blueprint, weights.arrays, origin, self.base_names, probe, seen)

    @property
    def step_fingerprint(self) -> str:
        """A hash of what the user's code does in a training step, the same on every device."""
        name = "step fingerprint", self.experiment.seed if self.experiment.augment.own else None
        return self.cached("networks", name, lambda: step_fingerprint(self))

    @property
    def total_steps(self) -> int:
        train, debug = self.experiment.train, self.experiment.debug
        per_epoch = max(
            1, len(self.data.val if debug.overfit else self.data.train) // train.batch_size
        )
        epochs = max(train.epochs, math.ceil((train.min_steps or 0) / per_epoch))
        steps = train.steps or epochs * per_epoch
        return min(steps, debugging.QUICK_STEPS) if debug.quick else steps

    def batches(self, target: Target | None = None) -> Batches:
        """Returns the training batches. With a target, they read only this host's rows."""
        return make_batches(self, target)

    @cached_property
    def augmentation(self) -> Augmentation:
        return make_augmentation(self)

    def step_for(self, target: Target) -> TrainStep:
        """Returns the training step, for the replicas and the kernels of a target."""
        experiment, info = self.experiment, target.info
        schedule = make_schedule(experiment.schedule, self.batches(target).total_steps)
        replicas = Replicas(
            info.replicas, experiment.train.accumulate, are_sharded=bool(info.sharding)
        )
        step = make_step(self, schedule, replicas, info.rewrite)
        self.cached(
            "networks", ("exact", info.replicas), lambda: require_exact(self, info.replicas)
        )
        return step

    def trainer(self, target: Target, max_steps: int | None = None) -> Trainer:
        """Returns the training step, loaded on a target."""
        batches = self.batches(target)

        def load() -> Trainer:
            self.training_footprint(target).require_room()
            return Trainer(target, self.step_for(target), batches, max_steps)

        return self.loaded(target, ("train", max_steps), load)

    def training_footprint(self, target: Target) -> Footprint:
        """Estimates the memory for training from shapes alone, without compiling anything."""

        def shapes() -> tuple[TrainState, Arrays]:
            step = self.step_for(target)
            return step.state_shapes(), step.trainable.select(self.network.shapes.params)

        state, gradients = self.cached("networks", "state shapes", shapes)
        return Footprint.from_shapes(self.experiment, target.info, self.summary, state, gradients)

    def inference(self, kind: type[Pass], target: Target, max_steps: int | None = None) -> Pass:
        """Returns an `Evaluator` or a `Predictor` for this data's splits, loaded on a target."""
        split, replicas = self.data.train, target.info.replicas

        def load() -> Pass:
            size, options = self.experiment.train.microbatch_size, dict[str, Any]()
            if kind is Evaluator:
                options = {"lesson": self.lesson, "is_whole": needs_whole_batches(self, replicas)}
            if kind is Evaluator and packs(self) and not options["is_whole"]:
                own = math.ceil(size / replicas)
                length = options["packed_length"] = PackedSplit.length_for(split, own)
                size = replicas * max(1, int(own * split.lengths.mean() / length))
            options["trimming"] = make_trimming(self)
            return kind(self.task, target, self.network, split, size, max_steps, **options)

        return self.loaded(target, (kind.__name__, max_steps, json.dumps(self.calibration)), load)

    @property
    def own_metrics(self) -> dict[str, Callable[..., float]]:
        are_weighted = any(x.weights is not None for x in self.data.source.parts.values())
        named = {"sample_weight": None} if are_weighted else {}
        return {
            name: bind_function(metric, f"metrics.{name}", "labels", "predictions", **named)
            for name, metric in self.experiment.metrics.items()
        }

    def scorer(self, target: Target) -> Scorer:
        """Returns the function that scores weights with the task's metrics and the user's."""
        own, evaluator = self.own_metrics, self.inference(Evaluator, target)
        scorer = Scorer(self.task, evaluator, lambda: self.inference(Predictor, target), own)
        if own:
            scorer.predictor()  # so that a task which cannot predict is refused before it trains
        return scorer

    def loaded(self, target: Target, name: object, load: Callable[[], Loadable]) -> Loadable:
        """Calls `load` to put a program on the target, after checking that the weights fit.

        An earlier job's program is reused if that job differs only in run-time values.
        """
        require_precision(target, self.experiment.train.precision)
        summary = self.summary  # this explains a mistake in the shapes better than a trace would
        weights = TrainState(self.network.shapes, (), None, None)
        Footprint.from_shapes(self.experiment, target.info, summary, weights).require_room()
        return self.cached("programs", (name, id(target), *self.data.train.examples.known), load)

    def cached(self, kind: Any, name: object, make: Callable[[], Loadable]) -> Loadable:
        """Returns what `make` gave for any assembly whose steps compile to the same programs."""
        return self.cache.get(kind, (name, self._key), make)

    @cached_property
    def _key(self) -> str:
        """A hash that is equal for two assemblies whose steps compile to the same programs."""
        described = self.data.source.description
        stored = self.trained and repr(self.trained.blueprint)
        given = self.pretrained and (self.pretrained.sha256, self.pretrained.config)
        settings = identity.compiled_settings(self.experiment)
        models = stored, given, self.teacher_tags, repr(self.graph)
        return digest([settings, self.data.part_hashes, described, *models])

    def _measured_blueprint(self) -> Blueprint:
        experiment, data = self.experiment, self.data
        task = self.trained.blueprint.task if self.trained else resolve_task(experiment.task, data)
        kind: Any = locate(task, "task")
        facts = measured_facts(task, data, None if self.trained else experiment.train)
        output_size = kind.output_size(data.sample)
        if self.trained:
            return self.trained.blueprint.for_data(facts, kind.fixed_facts, output_size)
        model, config = experiment.model, self.pretrained.config if self.pretrained else {}
        blueprint = Blueprint(
            model.architecture if self.graph else architecture.resolve_settings(model, config),
            task,
            data.source.schema,
            output_size,
            facts,
            resolve_lora(model.lora, data.source.schema, self.pretrained),
            self.total_steps,
        )
        if self.graph or is_pytorch(blueprint.model, blueprint.schema, output_size):
            graph = self.graph or Importer(blueprint, model, self.pretrained, data.train).graph()
            blueprint = with_graph(blueprint, graph, self.pretrained)
        earlier = self.pretrained.blueprint if self.pretrained else None
        is_kept = kind.facts_go_with_the_head and not experiment.train.remeasure
        return blueprint.with_facts_of(earlier) if earlier and is_kept else blueprint
