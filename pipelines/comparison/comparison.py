"""Ranking rows of runs, testing them against each other, and stating a verdict."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ropeway.errors import UserError, suggest
from ropeway.pipelines.comparison import statistics
from ropeway.pipelines.comparison.rows import Row, group, is_complete, warnings_about
from ropeway.pipelines.tracking.goal import CHANGE_THE_LOSS, INCOMPARABLE, usual_direction
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.ranges import SIGNS, Direction

_COSTS = ("_ms", "milliseconds", "_mib", "_error", "compile_seconds")


@dataclass(frozen=True)
class Comparison:
    """Rows of runs, ranked by a metric and tested against one of them."""

    metric: str
    sign: int  # 1 if a larger score is better, and -1 if a smaller one is
    alpha: float
    rows: list[Row]  # the best first
    anchor: int  # the index of the row that the others are tested against
    has_baseline: bool
    p_values: dict[int, float]  # Holm-corrected, by the row's index
    warnings: list[str]
    is_ranked: bool = True  # it is not if the rows' settings change what the metric measures

    @property
    def unit(self) -> str:
        """What the means are taken over: "seed", "fold", or "run" if the rows differ in that."""
        kinds = {"fold" if row.folds else "seed" for row in self.rows}
        return kinds.pop() if len(kinds) == 1 else "run"

    def records(self) -> list[dict[str, Any]]:
        """Returns each row's settings, statistics and finding as a dict, the best row first."""
        return [
            {
                "settings": row.settings,
                "seeds": len({run.params.get("seed") for run in row.scored(self.metric)}),
                "folds": row.folds and len(row.scores(self.metric).by_unit),
                "failed": row.failed,
                **asdict(statistics.summarise(row.scores(self.metric), self.alpha)),
                "p": self.p_values.get(index),
                "finding": self._finding(index),
                "runs": {name: run.id for name, run in row.runs.items()},
            }
            for index, row in enumerate(self.rows)
        ]

    def _finding(self, index: int) -> str:
        if index == self.anchor and self.is_ranked:
            return "baseline" if self.has_baseline else "best"
        if index not in self.p_values:
            return "cannot tell"
        if self.p_values[index] > self.alpha:
            return "not distinguishable"
        ours, theirs = (self.rows[i].scores(self.metric) for i in (index, self.anchor))
        return "better" if ours.minus(theirs).sum() * self.sign > 0 else "worse"

    @property
    def verdict(self) -> str:
        """The outcome of the tests, as one sentence."""
        others, label = len(self.rows) - 1, self.rows[self.anchor].label
        if not others:
            return "The runs have the same settings, so there is nothing to tell apart."
        if not self.is_ranked:
            return f"No row is the best, as {INCOMPARABLE}."
        if not self.p_values:
            needed = f"at least two {self.unit}s in common"
            return f"Cannot tell whether the rows differ: that takes {needed}."
        findings = [self._finding(index) for index in self.p_values]
        method = f"(paired by {self.unit}, Holm-corrected, level {self.alpha:g})"
        if not self.has_baseline and findings.count("worse") == others:
            return f"{label} is better than every other row {method}."
        apart = len(findings) - findings.count("not distinguishable")
        role = "the baseline" if self.has_baseline else "ranked first"
        if not apart:
            return f"{label} is {role}, and cannot be told apart from any other row {method}."
        return f"{label} is {role}, and differs from {apart} of the {others} other rows {method}."


def compare(
    runs: Sequence[StoredRun],
    metric: str | None,
    baseline: StoredRun | None,
    alpha: float,
    best: Direction | None = None,
) -> Comparison:
    """Groups runs by their settings, ranks the rows, and tests each row against an anchor.

    The anchor is the row of `baseline`, or else the best row. `best` says which way the metric is
    better.
    """
    complete = list(filter(is_complete, runs))
    if not complete:
        raise UserError("None of these runs has finished, so there is nothing to compare.")
    is_given, metric = metric is not None, metric or _default_metric(complete)
    if metric not in (known := {name for run in complete for name in run.metrics}):
        raise UserError(f"--metric {metric} is in none of the runs. {suggest(metric, known)}")
    rows = group(runs)
    sign = SIGNS[best or _direction(metric, complete)]

    def rank(row: Row) -> tuple[bool, bool, bool, float]:
        """Ranks rows with failed seeds, or with only one, last: their mean may be luck."""
        row_scores = row.scores(metric)
        mean = statistics.summarise(row_scores, alpha).mean
        return mean is None, row.failed > 0, len(row_scores.by_unit) < 2, -sign * (mean or 0)

    differing = {key.partition(".")[0] for key in rows[0].settings}
    if not is_given and metric.endswith("/loss") and differing & {*CHANGE_THE_LOSS}:
        return Comparison(metric, sign, alpha, rows, 0, False, {}, warnings_about(runs), False)
    rows.sort(key=rank)
    anchor = next((i for i, row in enumerate(rows) if baseline and baseline.id in row.run_ids), 0)
    scores = [row.scores(metric) for row in rows]
    p_values = statistics.against(scores, anchor, chosen_beforehand=baseline is not None)
    warnings = warnings_about(runs) + [
        f"Only {len(row_scores.by_unit)} of the {row_scores.folds} folds "
        f"have a score for {row.label}."
        for row, row_scores in zip(rows, scores, strict=True)
        if len(row_scores.by_unit) < (row_scores.folds or 0)
    ]
    return Comparison(metric, sign, alpha, rows, anchor, baseline is not None, p_values, warnings)


def _default_metric(runs: Sequence[StoredRun]) -> str:
    """Returns the monitored validation metric, as choosing by a test score would bias that score.

    It returns the test metric if a run lacks the validation score, or if the folds are test splits.
    """
    if len(headlines := sorted({run.goal.headline for run in runs if run.has_scores})) > 1:
        raise UserError(
            f"The runs have different tasks, with the metrics {' and '.join(headlines)}. "
            "Compare runs of one task, or name a --metric."
        )
    goal = next((run for run in runs if run.has_scores), runs[0]).goal
    monitored = f"best/val/{goal.monitor}"
    are_validated = all(monitored in run.metrics for run in runs)
    are_folds_tested = all(run.tags.get("data.folded") == "test" for run in runs)
    return monitored if are_validated and not are_folds_tested else f"test/{goal.headline}"


def _direction(metric: str, runs: Sequence[StoredRun]) -> Direction:
    name = metric.rpartition("/")[2]
    directions = next(run for run in runs if metric in run.metrics).goal.directions
    if name in directions and directions[name] is None:
        raise UserError(
            f"The task does not say which way {name} is better. Add --best min or --best max."
        )
    is_a_cost = metric.startswith("parity/") or name.endswith(_COSTS)
    return directions.get(name) or usual_direction(name) or ("min" if is_a_cost else "max")
