"""A comparison on the screen and in files."""

import json
from pathlib import Path

import numpy as np

from ropeway.pipelines.comparison.comparison import Comparison
from ropeway.pipelines.comparison.rows import Row, is_complete
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_csv, as_markdown, figure
from ropeway.pipelines.tracking.store import Store

FORMAT = 2
_FIELDS = ("seeds", "folds", "failed", "mean", "std", "low", "high", "p", "finding")
_PLOTTED_ROWS, _MARKED_POINTS = 8, 30


def _table(comparison: Comparison) -> tuple[list[str], list[list[object]]]:
    fields = [x for x in _FIELDS if x != "folds" or comparison.unit != "seed"]
    columns = [*comparison.rows[0].settings, *fields]
    return columns, [[*r["settings"].values(), *map(r.get, fields)] for r in comparison.records()]


def _heading(comparison: Comparison) -> str:
    level = f"{100 * (1 - comparison.alpha):g}%"
    return (
        f"{comparison.metric} over {comparison.unit}s. "
        f"Low to high is the mean's {level} confidence interval."
    )


def show(comparison: Comparison) -> None:
    """Prints a comparison's table, verdict and warnings."""
    terminal.say(f"{_heading(comparison)}\n")
    terminal.show_table(*_table(comparison))
    terminal.say(f"\n{comparison.verdict}")
    for warning in comparison.warnings:
        terminal.warn(warning)


def write(comparison: Comparison, store: Store, folder: Path) -> None:
    """Writes `comparison.md`, `.csv`, `.json` and `.png` into a folder."""
    notes = as_markdown(
        ["Verdict"], [[text] for text in (comparison.verdict, *comparison.warnings)]
    )
    facts = {
        "format": FORMAT,
        "metric": comparison.metric,
        "alpha": comparison.alpha,
        "verdict": comparison.verdict,
    }
    texts = {
        "md": f"{_heading(comparison)}\n\n{as_markdown(*_table(comparison))}\n{notes}",
        "csv": as_csv(*_table(comparison)),
        "json": json.dumps(
            facts | {"warnings": comparison.warnings, "rows": comparison.records()}, indent=1
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, text in texts.items():
        (folder / f"comparison.{suffix}").write_text(text, encoding="utf-8")
    _draw(comparison, store, folder / "comparison.png")


def _draw(comparison: Comparison, store: Store, file: Path) -> None:
    curves = ["train/loss", f"val/{comparison.metric.rpartition('/')[2]}"]
    with figure(file, 10, 4) as drawing:
        drawing.suptitle(f"Mean over {comparison.unit}s, with a band of one standard deviation")
        for axes, name in zip(drawing.subplots(1, 2), curves, strict=True):
            for index, row in enumerate(comparison.rows[:_PLOTTED_ROWS]):
                steps, values = _curves(store, row, name)
                if not steps:
                    continue
                mean, std = values.mean(0), values.std(0, ddof=min(1, len(values) - 1))
                colour, marker = f"C{index}", "." if len(steps) < _MARKED_POINTS else ""
                axes.plot(steps, mean, f"{colour}{marker}-", label=f" {row.label[:60]}")
                axes.fill_between(steps, mean - std, mean + std, color=colour, alpha=0.2, lw=0)
            axes.set(xlabel="step", title=name)
            axes.grid(alpha=0.3)
            if axes.lines and name == curves[0]:
                axes.legend(loc="upper right")


def _curves(store: Store, row: Row, name: str) -> tuple[list[int], np.ndarray]:
    """Returns the steps that all of a row's runs logged, and the values there: [runs, steps]."""
    runs = [run for run in row.runs.values() if is_complete(run) and name in run.metrics]
    histories = [store.history(run, [name])[name] for run in runs]
    steps = sorted(set.intersection(*map(set, histories))) if runs else []
    return steps, np.array([[history[step] for step in steps] for history in histories])
