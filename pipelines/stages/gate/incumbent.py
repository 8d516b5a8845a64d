"""The registered model that a gate compares a new one with, on examples that neither trained on."""

from dataclasses import replace
from functools import partial

import numpy as np

from ropeway.conf.nested import is_users_target
from ropeway.conf.schema import Experiment
from ropeway.devices import xla
from ropeway.devices.target import Target
from ropeway.errors import UserError
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.factories import make_metrics
from ropeway.pipelines.assembly.held_out import unknown_examples
from ropeway.pipelines.assembly.programs import Programs
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.serving import replay
from ropeway.pipelines.stages import edits
from ropeway.pipelines.stages.loading import read_trained
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.training.evaluation import Evaluator, Predictor, Scorer
from ropeway.pipelines.training.teachers import Lesson


class Incumbent:
    """An earlier run's model, with the part of a challenger's validation split that is new to it.

    Attributes:
        trained: The model.
        challengers_split: Those examples, as the challenger reads them.
        directions: Which way each of its metrics is better.
        notes: Phrases about how it is scored.
    """

    def __init__(
        self,
        run: StoredRun,
        challenger: Assembly,
        metric: str,
        experiment: Experiment,
        target: Target,
        store: Store,
    ) -> None:
        self.trained, self.notes = read_trained(store, run), list[str]()
        # Its splits do not matter, as it is scored on the challenger's.
        given = challenger.began_with, challenger.cache, challenger.taught_by  # the same teachers
        own = Assembly.load(experiment, self.trained, *given, is_new=True)
        self.directions = {**challenger.goal.directions, **run.goal.directions}
        self._choose_examples(own, challenger, is_new="data" in store.tracking.trust)
        try:
            edits.require_same_results(self.trained, store, run, of_task=False)
            self._scorer = Programs(own, target).scorer()
            self._network, self._weights = own.network, own.weights()
            self.directions = dict(own.goal.directions)
        except edits.Edited as edited:
            self._replay(own, run, store, edited)
        if "edits" not in store.tracking.trust:  # its data and its task come from today's code
            if not (self.trained.seen and self.trained.seen.is_mostly_in(own.data)):
                edits.require_same_reader(own, store, run)
            edits.require_same_task(self.trained, self._network, self._weights, metric, store, run)
            edits.require_same_scores(own, partial(self._scorer, self._weights), store, run)

    def scores(self) -> dict[str, float]:
        """Returns its scores on the examples that both models are compared on."""
        return self._scorer(self._weights, self._split)

    def _choose_examples(self, own: Assembly, challenger: Assembly, *, is_new: bool) -> None:
        theirs, self._split, seen = challenger.data.val, own.data.val, self.trained.seen
        # Another tokenizer or context cuts a text into other windows, which cannot be paired.
        are_paired = len(theirs.examples) == len(self._split.examples)
        if are_paired:
            self._split = replace(self._split, rows=theirs.rows)
        is_its_own = np.array_equal(self._split.rows, own.data.val.rows)
        self.challengers_split: Split = theirs
        if is_new or seen is None or (is_its_own and seen.is_of(own.data)):
            return
        if seen.may_hide(own.data.source, self._split) and "val" not in own.data.source.parts:
            raise UserError(unknown_examples(self.trained.origin))
        if not seen.keys:
            return
        unseen = np.flatnonzero(~seen.trained_on(own.data.source, self._split))
        if not len(unseen):
            raise UserError(
                f"It has trained on all {len(self._split):,} validation examples. Give a file of "
                "new ones for that split."
            )
        if len(unseen) < len(self._split):
            self.notes.append(
                f"compared on the {len(unseen):,} of {len(self._split):,} validation examples that "
                "it did not train on"
            )
            self._split = self._split.select(unseen)
            self.challengers_split = theirs.select(unseen) if are_paired else theirs

    def _replay(self, own: Assembly, run: StoredRun, store: Store, edited: edits.Edited) -> None:
        """Prepares to score the model through its served program, which needs none of its code."""
        if (program := edits.served_program(store, run)) is None or (
            cpu := xla.stand_in(1)
        ) is None:
            raise edited
        size = own.experiment.train.microbatch_size
        try:
            self._network, self._weights = replay.as_network(program, self.trained, own.task)
            arguments = own.task, cpu, self._network, self._split, size
            predictor, steps = partial(Predictor, *arguments), own.blueprint.total_steps
            is_whole = is_users_target(own.blueprint.task.target)
            evaluator = Evaluator(*arguments, lesson=Lesson(steps, steps), is_whole=is_whole)
            metrics = make_metrics(own.experiment, own.data.source)
            self._scorer = Scorer(own.task, evaluator, predictor, metrics)
            self._scorer.evaluator.compile()
        # A task of the user's may also call the model in a way that the program does not offer.
        except (replay.Unsuited, AttributeError, TypeError) as error:
            raise UserError(f"{edited} Its served model cannot stand in: {error}.") from error
        self.notes.append("scored through its served model, as its code has changed")
