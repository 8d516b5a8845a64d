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
        from ropeway.pipelines.scheduling.reports import plots  # late, as it loads NumPy

        plots.draw(parent, ranked, goal.monitor)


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
        how = f"the best of the {repeats} {unit} whose mean {metric} is best"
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
