"""`pipeline=audit`, which inspects a dataset before any training."""

import numpy as np

from ropeway.conf.schema import Component, DatasetConfig
from ropeway.errors import UserError
from ropeway.pipelines.assembly.factories import make_task_for_data, resolve_task, task_class
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.leaks import duplicates
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.reports.formats import report_table
from ropeway.pipelines.stages.reports.inputs import describe_data, warn_of_giveaways
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.tracking.run import Run

_TROUBLES = {
    "duplicates_within_splits": "repeated",
    "duplicates_across_splits": "across splits",
    "duplicates_with_other_labels": "labels differ",
}


class Audit:
    """The stage that reports a dataset's sizes, labels, unreadable files and duplicates."""

    def __init__(
        self,
        *,
        dataset: DatasetConfig,
        task: Component,
        cache: Cache,
        trained_with: Schema | None = None,
    ) -> None:
        label_kind = task_class(task).label_kind
        self.data = data = load_dataset(
            dataset,
            keep_going=True,
            label_kind=label_kind,
            cache=cache,
            trained_with=trained_with,
        )
        self.plan, self._task = data.plan(), None
        try:
            task = resolve_task(task, data)
        except UserError as error:  # everything but the labels can be audited without a task
            self.plan["note"] = f"The labels are not looked at. {error}"
            return
        if task_class(task).audit is not Task.audit:
            self._task = make_task_for_data(task, data)

    def run(self, run: Run) -> dict[str, float]:
        describe_data(run, self.data)
        warn_of_giveaways(run, self.data)
        results: dict[str, float] = {name: len(split) for name, split in self.data.splits.items()}
        results |= self._task.audit(run, self.data) if self._task else {}
        unreadable = list(self.data.source.unreadable.items())
        report_table(run, "unreadable", ("unreadable file", "why"), unreadable)
        results |= {"unreadable": len(unreadable)} | self._duplicates(run)
        results = {f"audit/{name}": value for name, value in results.items()}
        run.metrics(results)
        return results

    def _duplicates(self, run: Run) -> dict[str, float]:
        """Logs a table of duplicated examples, and returns how many groups have each trouble."""
        totals = dict.fromkeys(_TROUBLES, 0)
        rows = []
        for number, copies in enumerate(duplicates(self.data), 1):
            splits, labels = {copy.split for copy in copies}, {copy.label for copy in copies}
            # Whether each of `_TROUBLES` applies, in its order.
            kinds = len(splits) < len(copies), len(splits) > 1, len(labels) > 1
            for name, applies in zip(totals, kinds, strict=True):
                totals[name] += applies
            trouble = ", ".join(np.compress(kinds, list(_TROUBLES.values())))
            rows += [(number, copy.name, copy.split, copy.label, trouble) for copy in copies]
        label = "class" if self.data.source.has_one_class_each else "label"
        report_table(run, "duplicates", ("duplicate", "example", "split", label, "trouble"), rows)
        return dict(totals)
