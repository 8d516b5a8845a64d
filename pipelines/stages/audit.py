"""Look at a dataset before training on it."""

import numpy as np

from ropeway.conf.schema import DatasetConfig
from ropeway.pipelines import terminal
from ropeway.pipelines.data.duplicates import duplicates
from ropeway.pipelines.data.splits import load_dataset
from ropeway.pipelines.formats import as_csv
from ropeway.pipelines.stages.reports.inputs import describe_data
from ropeway.pipelines.stages.reports.sheets import COLUMNS, draw_sheet
from ropeway.pipelines.tracking.run import Run

_SHOWN, _SHEET_CLASSES = 20, 20
_TROUBLES = {
    "duplicates_within_splits": "repeated",
    "duplicates_across_splits": "across splits",
    "duplicates_with_other_labels": "labels differ",
}


class Audit:
    def __init__(self, *, dataset: DatasetConfig) -> None:
        self.data = load_dataset(dataset, keep_going=True)
        self.plan = self.data.plan()

    def run(self, run: Run) -> dict[str, float]:
        describe_data(run, self.data)
        results: dict[str, float] = {name: len(split) for name, split in self.data.splits.items()}
        results["imbalance"] = self._classes(run)
        unreadable = list(self.data.source.unreadable.items())
        _report(run, "unreadable", ("unreadable file", "why"), unreadable)
        results |= {"unreadable": len(unreadable)} | self._duplicates(run)
        self._contact_sheet(run)
        run.metrics(results := {f"audit/{name}": value for name, value in results.items()})
        return results

    def _classes(self, run: Run) -> float:
        """Returns how many times larger than the smallest class the largest is, in training."""
        names, splits = self.data.source.class_names, self.data.splits
        counts = {
            key: np.bincount(split.classes, minlength=len(names)) for key, split in splits.items()
        }
        rows = list(zip(names, *(x.tolist() for x in counts.values()), strict=True))
        _report(run, "classes", ("class", *counts), rows)
        largest = np.argsort(-counts["train"], kind="stable")[:50]
        with run.figure("reports/balance.png", 7, 1.2 + 0.2 * len(largest)) as drawing:
            axes, left = drawing.subplots(), np.zeros(len(largest))
            for split, x in counts.items():
                axes.barh(range(len(largest)), x[largest], left=left, label=split)
                left += x[largest]
            axes.set_yticks(range(len(largest)), [names[index][:30] for index in largest])
            axes.set(xlabel="examples", ylim=(len(largest) - 0.4, -0.6))
            drawing.legend(loc="outside upper center", ncols=3, frameon=False)
        return float(counts["train"].max() / max(counts["train"].min(), 1))

    def _duplicates(self, run: Run) -> dict[str, float]:
        totals = dict.fromkeys(_TROUBLES, 0)
        rows = []
        for number, copies in enumerate(duplicates(self.data), 1):
            splits, labels = {copy.split for copy in copies}, {copy.label for copy in copies}
            kinds = len(splits) < len(copies), len(splits) > 1, len(labels) > 1
            for name, applies in zip(totals, kinds, strict=True):
                totals[name] += applies
            trouble = ", ".join(np.compress(kinds, list(_TROUBLES.values())))
            rows += [(number, copy.name, copy.split, copy.label, trouble) for copy in copies]
        _report(run, "duplicates", ("duplicate", "example", "split", "class", "trouble"), rows)
        return dict(totals)

    def _contact_sheet(self, run: Run) -> None:
        """A row for each class, spread evenly over its training examples."""
        train, cells = self.data.train, []
        for index in np.unique(train.classes)[:_SHEET_CLASSES]:
            members = np.flatnonzero(train.classes == index)
            chosen = members[np.unique(np.linspace(0, len(members) - 1, COLUMNS).astype(int))]
            caption = self.data.source.class_names[index][:20]
            cells.append([(example, caption) for example in train.take(chosen)["inputs"]])
        title = "Training examples, as the model is given them"
        draw_sheet(run, "reports/contact_sheet.png", title, cells)


def _report(run: Run, name: str, columns: tuple[str, ...], rows: list) -> None:
    run.text(f"reports/{name}.csv", as_csv(columns, rows))
    if rows:
        terminal.say()
        terminal.show_table(columns, rows[:_SHOWN])
    if len(rows) > _SHOWN:
        terminal.say(f"The other {len(rows) - _SHOWN:,} are in reports/{name}.csv.")
