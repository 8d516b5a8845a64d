"""`Assembly`, which makes all the objects of one experiment and keeps them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import jax
import numpy as np

from ropeway.conf.build import bind_function
from ropeway.conf.schema import Experiment
from ropeway.models.pytorch.graph import Graph
from ropeway.pipelines.assembly.examples import read_examples
from ropeway.pipelines.assembly.factories import (
    check_task_settings,
    make_augmentation,
    measured_facts,
    resolve_lora,
    resolve_task,
    task_class,
)
from ropeway.pipelines.assembly.held_out import HeldOut
from ropeway.pipelines.assembly.importing import (
    Importer,
    is_pytorch,
    with_graph,
    without_guesses,
)
from ropeway.pipelines.assembly.start import Start
from ropeway.pipelines.assembly.teaching import make_teachers
from ropeway.pipelines.data import debugging
from ropeway.pipelines.data.augmentation import Augmentation
from ropeway.pipelines.data.refusing import refusing
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.system.array_files import IN_MEMORY, Staging
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.tasks.task import Facts, Task
from ropeway.pipelines.tracking import identity
from ropeway.pipelines.tracking.goal import Goal, check_metric, usual_direction
from ropeway.pipelines.trained import architecture
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.pretrained import Pretrained
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Weights
from ropeway.pipelines.training.summary import Summary, summarise
from ropeway.pipelines.training.teachers import Lesson, Teacher

Made = TypeVar("Made")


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
        """Reads the data. `is_new` says that no given weights have trained on any of it."""
        cache, taught_by = cache or Cache(), taught_by or {}
        if pretrained and not trained:
            pretrained = without_guesses(pretrained, experiment.model, graph)
        dataset, data, held_out = read_examples(
            experiment, trained or pretrained, taught_by.values(), cache, is_new=is_new, graph=graph
        )
        return cls(
            experiment.model_copy(update={"dataset": dataset}),
            debugging.cut_down(data, experiment.debug, experiment.train.batch_size),
            trained,
            pretrained=None if trained else pretrained,
            cache=cache,
            held_out=held_out,
            taught_by=taught_by,
            began_with=pretrained if trained else None,
            graph=graph,
        )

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
        check_task_settings(experiment, task, self.task_name, self.data.source)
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
        return self.cached(
            "networks", "teachers", lambda: make_teachers(self.start, self.taught_by)
        )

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
    def start(self) -> Start:
        cache, key = self.cache, self._key  # a reference to `self` would keep large weights alive
        return Start(
            self.experiment,
            self.blueprint,
            self.network,
            self.data.train,
            self.pretrained or self.began_with,
            self.trained,
            lambda name, make: cache.get("networks", (name, key), make),
        )

    def weights(self, staging: Staging = IN_MEMORY) -> Weights:
        """Returns the trained weights, or else those that training starts from."""
        return self.trained.weights(self.network) if self.trained else self.start.weights(staging)

    @property
    def total_steps(self) -> int:
        train, debug = self.experiment.train, self.experiment.debug
        per_epoch = max(
            1, len(self.data.val if debug.overfit else self.data.train) // train.batch_size
        )
        epochs = max(train.epochs, math.ceil((train.min_steps or 0) / per_epoch))
        steps = train.steps or epochs * per_epoch
        return min(steps, debugging.QUICK_STEPS) if debug.quick else steps

    @cached_property
    def augmentation(self) -> Augmentation:
        return make_augmentation(self.experiment.augment, self.task, self.data.source)

    def cached(self, kind: Any, name: object, make: Callable[[], Made]) -> Made:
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
        kind = task_class(task)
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
