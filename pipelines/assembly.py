"""The one place where settings become objects: a task, a network, an optimizer and batches."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import optax
from flax import nnx

from ropeway.conf.build import bind, bind_fully, bind_function, build, locate, parameters
from ropeway.conf.schema import Component, Experiment, OptimizerConfig, ScheduleConfig
from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Target, Tree, require_precision
from ropeway.errors import UserError
from ropeway.pipelines import identity, refusals
from ropeway.pipelines.cache import Cache
from ropeway.pipelines.data import debugging
from ropeway.pipelines.data.augmentation import Augmentation
from ropeway.pipelines.data.loading import load_dataset, normalizes
from ropeway.pipelines.data.preprocessing import fit_preprocessing
from ropeway.pipelines.data.source import map_fields
from ropeway.pipelines.data.splits import Dataset, HostRows
from ropeway.pipelines.footprint import Footprint
from ropeway.pipelines.goal import Goal, usual_direction
from ropeway.pipelines.tasks.auto import BUILT_IN, Auto
from ropeway.pipelines.tasks.task import Facts, Task
from ropeway.pipelines.training import optimizers
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.evaluation import Evaluator, Predictor
from ropeway.pipelines.training.losses import arguments_of
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.plateau import PlateauRule
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.training.schedules import Plateau, after_warmup
from ropeway.pipelines.training.scoring import Scorer
from ropeway.pipelines.training.state import Arrays, TrainState, Weights
from ropeway.pipelines.training.step import TrainStep
from ropeway.pipelines.training.summary import Summary, summarise
from ropeway.pipelines.training.trainable import Trainable, kernels
from ropeway.pipelines.weights import adapters, architecture
from ropeway.pipelines.weights.base import NO_BASE, Base
from ropeway.pipelines.weights.pretrained import Pretrained
from ropeway.pipelines.weights.weights_file import Header, StoredWeights, as_stored
from ropeway.ranges import Precision

Loadable = TypeVar("Loadable")
Pass = TypeVar("Pass", Evaluator, Predictor)


def task_class(task: Component) -> Any:
    """The class that `task._target_` names, with its settings checked."""
    kind: Any = bind(task, "task").func
    if kind is not Auto and not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"task._target_={task.target} is no subclass of ropeway.Task. Make it one.")
    if getattr(kind, "__abstractmethods__", None):
        raise UserError(f"task._target_={task.target} has no method `losses`. Add it.")
    return kind


def settled_task(task: Component, data: Dataset) -> Component:
    """The task itself, or the one that `task=auto` takes for this data."""
    is_auto = task_class(task) is Auto
    return Component(_target_=BUILT_IN[Auto.choose(data.source)[0]]) if is_auto else task


def measured_facts(task: Component, data: Dataset) -> Facts:
    """What a task measures on the data."""
    return as_stored(task_class(task).measure(data))


def make_task(header: Header, experiment: Experiment | None = None) -> Task:
    """The task of some weights. The experiment gives the settings that change only its loss."""
    offered = header.facts | {"class_names": header.class_names, "label_names": header.label_names}
    offered["tokenizer"] = header.tokenizer
    if experiment:
        objective = bind_function(experiment.objective, "objective", "logits", "targets")
        offered |= {"objective": objective, "class_weights": experiment.train.class_weights}
    return build(header.task, "task", **offered)


def make_network(header: Header, precision: Precision, *, sync_batch_norm: bool = True) -> Network:
    """The network that a header describes."""
    input_shape = map_fields(lambda x: x.input_shape, header.preprocessing)
    counts = header.table.category_counts if header.table else ()
    refusals.check_model_reads(header.model, input_shape, counts)
    sizes: dict[str, Any] = dict.fromkeys(("num_outputs", "num_classes"), header.output_size)
    sizes["category_counts"] = counts

    def model(rngs: nnx.Rngs) -> nnx.Module:
        module = build(header.model, "model", input_shape=input_shape, rngs=rngs, **sizes)
        if not isinstance(module, nnx.Module):
            raise UserError(f"model._target_={header.model.target} does not give an nnx.Module.")
        if (lora := header.lora) and lora.rank:
            adapters.add_adapters(module, lora.rank, lora.scale, lora.layers, rngs.params())
        return module

    return Network(model, header.preprocessing, precision, sync_batch_norm=sync_batch_norm)


def make_optimizer(config: OptimizerConfig, decayed: set[str]) -> optax.GradientTransformation:
    """Clipping, weight decay and the optimizer itself, as one transformation.

    An optimizer with a `weight_decay` parameter applies the decay in its own way. For the
    others, it is added to the gradient.
    """

    def mask(params: Arrays) -> dict[str, bool]:
        return {name: name in decayed for name in params}

    factory = bind_fully(config, "optimizer", learning_rate=None, weight_decay=None, mask=mask)
    clipping = [] if config.clip_norm is None else [optax.clip_by_global_norm(config.clip_norm)]
    adds_decay = bool(config.weight_decay) and "weight_decay" not in factory.keywords

    def rule(learning_rate: Tree, weight_decay: Tree) -> optax.GradientTransformation:
        values = {"learning_rate": learning_rate, "weight_decay": weight_decay}
        decay = [optax.add_decayed_weights(weight_decay, mask)] if adds_decay else []
        own = factory(**{k: x for k, x in values.items() if factory.keywords.get(k, 0) is None})
        return optax.chain(*clipping, *decay, own)

    return optimizers.with_hyperparameters(rule)


def make_schedule(config: ScheduleConfig, total_steps: int) -> optax.Schedule:
    """The share of `optimizer.lr` at each step."""
    steps = max(1, (config.horizon or total_steps) - config.warmup_steps)
    return after_warmup(build(config, "schedule", steps=steps), config.warmup_steps)


@dataclass(frozen=True, eq=False)
class Assembly:
    """An experiment's objects, each made when it is first asked for, and once in each worker."""

    experiment: Experiment
    data: Dataset
    stored: StoredWeights | None = None  # they bring their own model, task and preprocessing
    pretrained: Pretrained | None = None
    cache: Cache = field(default_factory=Cache)
    calibration: Facts = field(default_factory=dict)

    @classmethod
    def load(
        cls,
        experiment: Experiment,
        stored: StoredWeights | None = None,
        pretrained: Pretrained | None = None,
        cache: Cache | None = None,
    ) -> "Assembly":
        """Reads the data as the task and any given weights need it."""
        cache, dataset = cache or Cache(), experiment.dataset
        if "one_mean" in experiment.legacy and not dataset.input_kind:
            dataset = dataset.model_copy(update={"input_kind": "image"})
        if given := stored or pretrained:
            dataset = given.reading(dataset)
        label_kind = task_class(stored.header.task if stored else experiment.task).label_kind
        data = load_dataset(
            dataset,
            label_kind=label_kind,
            cache=cache,
            legacy=experiment.legacy,
            trained_with=given.trained_with if given else None,
        )
        if stored:
            stored.check_data(data)
        experiment = experiment.model_copy(update={"dataset": dataset})
        return cls(experiment, debugging.cut_down(data, experiment), stored, pretrained, cache)

    def with_train(self, **changes: Any) -> "Assembly":
        train = self.experiment.train.model_copy(update=changes)
        return replace(self, experiment=self.experiment.model_copy(update={"train": train}))

    def without_accumulation(self) -> "Assembly":
        return self.with_train(batch_size=self.experiment.train.microbatch_size, accumulate=1)

    @cached_property
    def header(self) -> Header:
        """What is stored with the weights."""
        header = self._kept("networks", "header", self._measured_header)
        return header.model_copy(update={"facts": header.facts | self.calibration})

    @cached_property
    def task(self) -> Task:
        header, task = self.header, make_task(self.header, self.experiment)
        takes = {*parameters(header.task, "task"), *arguments_of(task)}
        refusals.check_task_settings(self.experiment, self.task_name, takes, self.data.source)
        return task

    @property
    def task_name(self) -> str:
        target = self.header.task.target
        return {x: name for name, x in BUILT_IN.items()}.get(target, target)

    @cached_property
    def network(self) -> Network:
        train, header = self.experiment.train, self.header
        make = partial(make_network, header, train.precision, sync_batch_norm=train.sync_batch_norm)
        return self._kept("networks", "network", make)

    @cached_property
    def summary(self) -> Summary:
        batch, task = self.data.train.take(np.zeros(2, int)), self.task
        return self._kept("networks", "summary", lambda: summarise(self.network, task, batch))

    @cached_property
    def goal(self) -> Goal:
        directions = {name: usual_direction(name) for name in self.summary.means}
        directions |= self.task.directions
        directions |= {name: metric.best for name, metric in self.experiment.metrics.items()}
        headline = next(iter(self.task.directions), "loss")
        monitor = self.experiment.train.monitor or headline
        refusals.check_metric("train.monitor", monitor, directions)
        return Goal(monitor, headline, directions)

    @cached_property
    def plateau(self) -> PlateauRule | None:
        """The rule of `schedule=plateau`, which only the loop can follow."""
        if locate(self.experiment.schedule, "schedule") is not Plateau:
            return None
        schedule = build(self.experiment.schedule, "schedule")
        direction = refusals.check_metric(
            "schedule.monitor", schedule.monitor, self.goal.directions
        )
        return PlateauRule(direction=direction, **vars(schedule))

    def weights(self) -> Weights:
        """The stored ones, or else the pretrained ones and the seed's."""
        if self.stored:
            return self.stored.weights(self.network)
        return self.network.initial_weights(self.experiment.seed, self.given_weights)

    @cached_property
    def given_weights(self) -> Arrays:
        """Those of the pretrained weights that fit this network."""
        if not self.pretrained:
            return {}
        header, head = self.header.without_adapters, set()
        plain = make_network(header, "fp32") if self.header.lora else self.network
        if not header.tokenizer:  # with which the outputs are those that the weights were made for
            wider = header.model_copy(update={"output_size": header.output_size + 1})
            others = make_network(wider, "fp32").shapes.params
            head = {k for k, x in plain.shapes.params.items() if x.shape != others[k].shape}
        return self.pretrained.fitted_to(plain, header.model.target, head, header.output_names)

    @cached_property
    def base_names(self) -> frozenset[str]:
        """The arrays that adapters leave as they are. A new head is not among them."""
        if self.stored:
            return self.stored.base_names
        if not self.header.lora:
            return frozenset()
        names = {*self.network.shapes.params, *self.network.batch_statistics}
        if self.pretrained:
            names &= self.given_weights.keys()
        return frozenset(name for name in names if not adapters.is_adapter(name))

    @cached_property
    def base(self) -> Base:
        return Base.among(self.weights(), self.base_names) if self.base_names else NO_BASE

    def batches(self, target: Target | None = None) -> Batches:
        """With a target, only the rows of this host's replicas are read."""
        experiment, train, debug = self.experiment, self.experiment.train, self.experiment.debug
        split = self.data.val if debug.overfit else self.data.train
        own, replicas = (
            (target.info.own_replicas, target.info.replicas) if target else (range(1), 1)
        )
        refusals.check_batch_size(train, replicas, len(split))
        steps = train.steps or train.epochs * (len(split) // train.batch_size)
        return Batches(
            split,
            train.batch_size,
            total_steps=min(steps, debugging.QUICK_STEPS) if debug.quick else steps,
            seed=experiment.seed,
            microbatches=train.accumulate,
            lr=experiment.optimizer.lr,
            weight_decay=experiment.optimizer.weight_decay,
            label_smoothing=train.label_smoothing,
            augment=Augmentation() if debug.overfit else self.augmentation,
            strata=split.classes if train.sampling == "balanced" and not debug.overfit else None,
            host_rows=HostRows(own, replicas, train.accumulate),
        )

    @cached_property
    def augmentation(self) -> Augmentation:
        config, task = self.experiment.augment, self.task
        own = {}
        for name, change in config.own.items():
            key = f"augment.own.{name}"
            named = {"labels": None} if "labels" in parameters(change, key) else {}
            own[name] = bind_function(change, key, "inputs", "random", **named)
        built_in = config.model_dump(exclude={"own"})
        augmentation = Augmentation(
            **built_in, own=own, soft_labels=task.soft_labels, outside=task.outside_label
        )
        augmentation.check(self.data.source)
        return augmentation

    def step_for(self, target: Target) -> TrainStep:
        experiment, network, model = self.experiment, self.network, self.experiment.model
        info = target.info
        by_rank = {name for name, x in network.shapes.params.items() if x.ndim > 1}
        decayed = by_rank if "decay_by_rank" in experiment.legacy else kernels(network)
        step = TrainStep(
            network,
            self.task,
            make_optimizer(experiment.optimizer, decayed),
            make_schedule(experiment.schedule, self.batches(target).total_steps),
            Replicas(info.replicas, experiment.train.accumulate, are_sharded=bool(info.sharding)),
            info.rewrite,
            Trainable.matching(
                network.shapes, model.freeze or (), model.lr_scale or {}, self.base_names
            ),
            experiment.train.ema,
            repeats_randomness="shared_randomness" in experiment.legacy,
            logs_grad_norm=experiment.train.log_grad_norm,
        )
        if "training_iterate" in experiment.legacy:
            return replace(step, eval_params=lambda _state, params: params)
        if model.lr_scale and optimizers.keepers_of_eval_params(step.state_shapes().optimizer):
            raise UserError(
                f"model.lr_scale does not apply to {experiment.optimizer.target}, which keeps "
                "weights of its own for evaluation. Unset it."
            )
        return step

    def trainer(self, target: Target, max_steps: int | None = None) -> Trainer:
        batches = self.batches(target)

        def load() -> Trainer:
            self.training_footprint(target).require_room()
            return Trainer(target, self.step_for(target), batches, max_steps)

        return self.loaded(target, ("train", max_steps), load)

    def training_footprint(self, target: Target) -> Footprint:
        """From the shapes of the weights, their gradients and the optimizer's state."""

        def shapes() -> tuple[TrainState, Arrays]:
            step = self.step_for(target)
            return step.state_shapes(), step.trainable.of(self.network.shapes.params)

        state, gradients = self._kept("networks", "state shapes", shapes)
        return Footprint.from_shapes(self.experiment, target.info, self.summary, state, gradients)

    def inference(self, kind: type[Pass], target: Target, max_steps: int | None = None) -> Pass:
        """An `Evaluator` or a `Predictor` for this data's splits."""
        size, task = self.experiment.train.microbatch_size, self.task
        options = {"repeats_randomness": "shared_randomness" in self.experiment.legacy}
        return self.loaded(
            target,
            (kind.__name__, max_steps, json.dumps(self.calibration)),
            lambda: kind(task, target, self.network, self.data.train, size, max_steps, **options),
        )

    def scorer(self, target: Target) -> Scorer:
        own = {
            name: bind_function(metric, f"metrics.{name}", "labels", "predictions")
            for name, metric in self.experiment.metrics.items()
        }
        evaluator = self.inference(Evaluator, target)
        scorer = Scorer(self.task, evaluator, lambda: self.inference(Predictor, target), own)
        if own:
            scorer.predictor()  # so that a task which cannot predict is refused before it trains
        return scorer

    def loaded(self, target: Target, name: object, load: Callable[[], Loadable]) -> Loadable:
        """A program on the target. Another job's serves if it differs only in run-time values."""
        require_precision(target, self.experiment.train.precision)
        summary = self.summary  # which finds a mistake in the shapes in plainer words than a trace
        weights = TrainState(self.network.shapes, (), None, None)
        Footprint.from_shapes(self.experiment, target.info, summary, weights).require_room()
        return self._kept("programs", (name, id(target)), load)

    def _kept(self, kind: Any, name: object, make: Callable[[], Loadable]) -> Loadable:
        return self.cache.get(kind, (name, self._key), make)

    @cached_property
    def _key(self) -> str:
        """Equal for two assemblies whose steps compile to the same programs."""
        described, stored = (
            self.data.source.description,
            self.stored and self.stored.header.model_dump_json(),
        )
        given = self.pretrained and (self.pretrained.sha256, self.pretrained.config)
        settings = identity.compiled_settings(self.experiment)
        return identity.digest([settings, self.data.part_hashes, described, stored, given])

    def _measured_header(self) -> Header:
        experiment, data, dataset = self.experiment, self.data, self.experiment.dataset
        task = self.stored.header.task if self.stored else settled_task(experiment.task, data)
        kind: Any = locate(task, "task")
        facts, output_size = measured_facts(task, data), kind.output_size(data)
        if self.stored:
            return self.stored.header_for(facts, kind.fixed_facts, output_size)
        model = experiment.model
        preprocessing = fit_preprocessing(
            data,
            normalize=normalizes(dataset),
            kind=dataset.input_kind,
            image_size=dataset.image_size,
            channels=self.pretrained.channels if self.pretrained else None,
            mean=dataset.mean,
            std=dataset.std,
        )
        return Header(
            model=architecture.settled(model, self.pretrained.config if self.pretrained else {}),
            preprocessing=preprocessing,
            output_size=output_size,
            class_names=data.source.class_names,
            label_names=data.source.label_names,
            task=task,
            facts=facts,
            table=data.source.table,
            lora=model.lora if model.lora.rank else None,
            tokenizer=data.source.tokenizer,
        )
