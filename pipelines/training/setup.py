"""An experiment's parts, built from its settings and checked against each other."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ropeway.conf.build import bind_function
from ropeway.conf.schema import Experiment
from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Target, require_precision
from ropeway.errors import UserError
from ropeway.pipelines import identity
from ropeway.pipelines.data.augmentation import Augmentation
from ropeway.pipelines.data.preprocessing import fit_preprocessing
from ropeway.pipelines.data.splits import Dataset, Share, load_dataset
from ropeway.pipelines.keeping import kept
from ropeway.pipelines.training.evaluation import Evaluator
from ropeway.pipelines.training.feed import Feed
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.pretrained import Pretrained
from ropeway.pipelines.training.schedules import make_schedule
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.pipelines.training.step import Objective, TrainStep
from ropeway.pipelines.training.tuning import Tuning
from ropeway.pipelines.training.weights_file import StoredWeights


@dataclass(frozen=True)
class Setup:
    experiment: Experiment
    data: Dataset
    stored: StoredWeights | None  # they bring their own model and preprocessing
    pretrained: Pretrained | None
    share: Share = field(default_factory=Share)

    @classmethod
    def load(
        cls,
        experiment: Experiment,
        stored: StoredWeights | None = None,
        pretrained: Pretrained | None = None,
    ) -> "Setup":
        if given := stored or pretrained:
            dataset = given.reading(experiment.dataset)
            experiment = experiment.model_copy(update={"dataset": dataset})
        data = load_dataset(experiment.dataset)
        if stored:
            stored.check_data(data)
        return cls(experiment, data, stored, pretrained)

    def with_train(self, **changes: Any) -> "Setup":
        train = self.experiment.train.model_copy(update=changes)
        return replace(self, experiment=self.experiment.model_copy(update={"train": train}))

    def in_one_part(self) -> "Setup":
        return self.with_train(batch_size=self.experiment.train.part_size, accumulate=1)

    def sharing(self, target: Target) -> "Setup":
        """Reading only the rows of this host's replicas."""
        info = target.info
        share = Share(info.own_replicas, info.replicas, self.experiment.train.accumulate)
        return replace(self, share=share)

    @cached_property
    def network(self) -> Network:
        experiment, precision = self.experiment, self.experiment.train.precision
        if self.stored:
            return self.stored.network(precision)

        def fitted() -> Network:
            channels = self.pretrained.channels if self.pretrained else None
            preprocessing = fit_preprocessing(experiment.dataset, self.data, channels)
            class_names = self.data.source.class_names
            return Network(experiment.model.architecture, preprocessing, class_names, precision)

        return kept("networks", self.program_key, fitted)

    @property
    def program_key(self) -> str:
        """Equal for two setups whose steps compile to the same program."""
        return identity.digest([identity.compiled_settings(self.experiment), self.data.part_hashes])

    @cached_property
    def objective(self) -> Objective:
        objective = bind_function(self.experiment.objective, "objective", "logits", "targets")
        pair = jax.ShapeDtypeStruct((3, len(self.data.source.class_names)), np.float32)
        if jax.eval_shape(objective, pair, pair).shape != (3,):
            raise UserError(
                f"{self.experiment.objective.target} must give one loss for each example, "
                "not their mean."
            )
        return objective

    @cached_property
    def feed(self) -> Feed:
        experiment = self.experiment
        return Feed(
            split=self.data.train,
            seed=experiment.seed,
            train=experiment.train,
            optimizer=experiment.optimizer,
            augment=Augmentation(experiment.augment, self.data.source),
            share=self.share,
        )

    def weights(self) -> Weights:
        """The stored ones, or else the pretrained ones and the seed's."""
        if self.stored:
            return self.stored.weights(self.network)
        return self.network.initial_weights(self.experiment.seed, self._given)

    def step_for(self, target: Target) -> TrainStep:
        require_precision(target, self.experiment.train.precision)
        self.feed.check(target.info.replicas)
        experiment = self.experiment
        return TrainStep(
            network=self.network,
            objective=self.objective,
            optimizer=experiment.optimizer,
            schedule=make_schedule(experiment.schedule, self.feed.total_steps),
            replicas=Replicas(target.info.replicas, experiment.train.accumulate),
            rewrite=target.info.rewrite,
            tuning=Tuning.of(experiment.model, self.network.shapes),
            class_weights=self._class_weights(),
            ema=experiment.train.ema,
        )

    def evaluator_on(self, target: Target, max_steps: int | None = None) -> Evaluator:
        require_precision(target, self.experiment.train.precision)
        batch_size = self.experiment.train.part_size
        return Evaluator(
            target, self.network, self.objective, self.data.train, batch_size, max_steps
        )

    def describe(self) -> dict[str, str]:
        size = f"{self.network.parameter_count:,} parameters"
        facts = self.data.plan() | {"model": f"{size}, {self.network.precision}"}
        if self.pretrained:
            is_whole = len(self._given) == sum(map(len, self.network.shapes))
            notes = (
                self.pretrained.origin,
                "" if is_whole else "with a new head",
                self.pretrained.note,
            )
            facts["pretrained"] = "; ".join(filter(None, notes))
        return facts

    @cached_property
    def _given(self) -> Arrays:
        return self.pretrained.fitted_to(self.network) if self.pretrained else {}

    def _class_weights(self) -> np.ndarray | None:
        asked, count = self.experiment.train.class_weights, len(self.data.source.class_names)
        if asked == "balanced":  # every class weighs the same in all, and an example 1 on average
            sizes = np.bincount(self.data.train.classes, minlength=count)
            return (sizes.sum() / np.count_nonzero(sizes) / np.maximum(sizes, 1)).astype(np.float32)
        if asked is not None and len(asked) != count:
            raise UserError(
                f"train.class_weights has {len(asked)} values for {count} classes. "
                "Give one for each."
            )
        return None if asked is None else np.array(asked, np.float32)
