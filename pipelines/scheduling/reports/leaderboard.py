"""The report at the end of a sweep: the ranking, the best trial's command and the plots."""

import json
import shlex
from collections.abc import Sequence

from ropeway.conf.credentials import redacted
from ropeway.conf.overrides import as_typed, key_of
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.scheduling import ranking
from ropeway.pipelines.scheduling.graph import Trial
from ropeway.pipelines.tracking.goal import INCOMPARABLE
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.stored import BEST_TAG, TRIALS_FILE

_SHOWN = 20
_CURVES, _PANELS, _LABEL_LENGTH = 100, 6, 55


def conclude(trials: Sequence[Trial], parent: Run | None) -> None:
    """Prints the ranking and the best trial, and logs them on `parent` unless that is None."""
    goal, ranked = ranking.common_goal(trials), ranking.ranked(trials)
    metric, test_metric = f"best/val/{goal.monitor}", f"test/{goal.headline}"
    monitors = {x.scored.goal.monitor for x in trials if "best/val/loss" in x.scored.history}
    if others := sorted(monitors - {goal.monitor}):
        terminal.warn(f"The ranking is by {goal.monitor}, not by {' or '.join(others)}.")
    columns = ("#", "Trial", "State", metric, test_metric, "Device")
    rows = [_row(trial, metric, test_metric) for trial in ranked]
    terminal.say()
    terminal.show_table(columns, rows[:_SHOWN])
    if (hidden := len(rows) - _SHOWN) > 0:
        terminal.say(f"The other {hidden:,} are in the sweep's reports/leaderboard.csv.")
    terminal.say()
    best = ranking.best_of(trials)
    terminal.show_facts(_facts(trials, best, metric))
    if parent is None:
        return
    parent.text("reports/leaderboard.csv", as_csv(columns, rows))
    parent.text(TRIALS_FILE, json.dumps([trial.run_id for trial in ranked if trial.run_id]))
    parent.tags({BEST_TAG: best.label if best else ""})
    if best and (score := best.scored.last(metric)) is not None:
        parent.tags({"sweep.best_command": _command(best)})
        # A continued sweep logs at a later step, so that its best score replaces the earlier one.
        next_step = max(parent.history()[metric], default=0) + 1
        parent.metrics({metric: score}, step=max(len(trials), next_step))
        _plot(parent, ranked, goal.monitor)


def _facts(trials: Sequence[Trial], best: Trial | None, metric: str) -> dict[str, str]:
    if ranking.are_incomparable(trials):
        return {"Best": f"none: {INCOMPARABLE}"}
    if best is None:
        return {"Best": "none: no finished trial has a validation score"}
    repeats = sum(
        ranking.configuration_of(trial) == ranking.configuration_of(best) for trial in trials
    )
    how, unit = f"by {metric}", "trials" if best.job.config.dataset.folds else "seeds"
    if 1 < repeats < len(trials):
        how = f"the best of {repeats} {unit} of the setting with the best mean {metric}"
    elif repeats > 1 and best.job.config.dataset.folds:
        how += ", which is partly luck: report the mean over the folds that compare gives"
    facts = {"Best": f"{best.label}, {how}", "Repeat it": _command(best)}
    published = [x for x in trials if x.winner_nodes and all(n.has_result for n in x.winner_nodes)]
    if published:
        stages = ", ".join(node.name for node in published[0].winner_nodes)
        facts["Published"] = f"{' and '.join(x.label for x in published)}, through {stages}"
    return facts


def _row(trial: Trial, *metrics: str) -> Sequence[object]:
    scores, device = map(trial.scored.last, metrics), trial.scored.tags.get("device.actual")
    return trial.number + 1, trial.label, trial.status, *scores, device


def _command(trial: Trial) -> str:
    """Returns the command that repeats a trial as a single run."""
    overrides = [
        x for x in trial.job.overrides if key_of(x).split(".")[0] not in ("sweep", "launcher")
    ]
    threads = trial.scored.tags.get("device.threads", "")
    if threads.isdecimal() and not trial.job.config.device.threads:  # for bit-equal weights
        overrides.append(f"device.threads={threads}")
    return f"{terminal.command()} {shlex.join(map(as_typed, redacted(overrides)))}"


def _plot(parent: Run, ranked: Sequence[Trial], monitor: str) -> None:
    """Logs plots of the trials' validation curves, and of their scores by swept setting."""
    from ropeway.pipelines.reports.charts import COLOURS, Panel, Series, chart  # it loads NumPy

    scored = [trial for trial in ranked if trial.scored.last(f"best/val/{monitor}") is not None]
    curves = []
    for rank, trial in enumerate(scored[:_CURVES]):
        history = trial.scored.history
        points = history[f"val/{monitor}"] or history[f"best/val/{monitor}"]
        steps, scores = zip(*sorted(points.items()), strict=True)
        if rank < len(COLOURS):
            curves.append(Series(steps, scores, COLOURS[rank], trial.label[:_LABEL_LENGTH]))
        else:
            curves.insert(0, Series(steps, scores, "lightgrey"))
    panel = Panel("step", f"val/{monitor}", curves)
    chart(parent, "reports/curves.png", "The trials, with the best named", [panel])

    def by_setting(index: int, key: str) -> Panel:
        values = _numbers_if_possible([trial.point[index].partition("=")[2] for trial in scored])
        dots = []
        for n, trial in enumerate(scored):
            score = trial.scored.last(f"best/val/{monitor}") or 0.0
            colour, label = (COLOURS[0], "") if trial.has_finished else ("lightgrey", "pruned")
            dots.append(Series(values[n : n + 1], [score], colour, label, scattered=True))
        return Panel(key, f"best val/{monitor}", dots)

    if keys := [line.partition("=")[0] for line in scored[0].point][:_PANELS]:
        panels = [by_setting(index, key) for index, key in enumerate(keys)]
        chart(parent, "reports/settings.png", "The scores by setting", panels)


def _numbers_if_possible(texts: list[str]) -> list[float] | list[str]:
    try:
        return [float(text) for text in texts]
    except ValueError:
        return texts
