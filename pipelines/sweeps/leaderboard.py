"""How a sweep ends: the ranking, the best trial's command, the plots and the failures."""

import json
import math
import shlex
from collections.abc import Collection, Sequence

from ropeway.conf.credentials import redacted
from ropeway.conf.overrides import key_of
from ropeway.errors import RunFailed
from ropeway.pipelines import terminal
from ropeway.pipelines.formats import as_csv
from ropeway.pipelines.sweeps import plots
from ropeway.pipelines.sweeps.trial import State, Trial
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.stored import TRIALS_FILE
from ropeway.pipelines.workers.placement import Placement

_SHOWN = 20


def conclude(trials: Sequence[Trial], parent: Run | None) -> None:
    """Shows the ranking, and raises if a trial has failed. Only a `parent` records it."""
    goals = [trial.goal for trial in trials if {"test/loss", "best/val/loss"} & {*trial.history}]
    goal = goals[0] if goals else trials[0].goal
    metric, tested = f"best/val/{goal.monitor}", f"test/{goal.headline}"
    if others := sorted({other.monitor for other in goals} - {goal.monitor}):
        terminal.warn(f"The ranking is by {goal.monitor}, not by {' or '.join(others)}.")
    ranked = _ranked(trials, metric, goal.sign)
    columns = ("#", "Trial", "State", metric, tested, "Device")
    rows = [_row(trial, metric, tested) for trial in ranked]
    terminal.say()
    terminal.show_table(columns, rows[:_SHOWN])
    if (hidden := len(rows) - _SHOWN) > 0:
        terminal.say(f"The other {hidden:,} are in the sweep's reports/leaderboard.csv.")
    terminal.say()
    if parent:
        parent.text("reports/leaderboard.csv", as_csv(columns, rows))
        parent.text(TRIALS_FILE, json.dumps([trial.run_id for trial in ranked if trial.run_id]))

    best, score = ranked[0], _score(ranked[0], metric)
    if best.state is not State.FINISHED or score is None:
        terminal.show_facts({"Best": "none: no finished trial has a validation score"})
    else:
        terminal.show_facts({"Best": f"{best.label}, by {metric}", "Repeat it": _command(best)})
        if parent:
            parent.tags({"sweep.best": best.label, "sweep.best_command": _command(best)})
            parent.metrics({metric: score}, step=len(trials))
            plots.draw(parent, ranked, goal.monitor)
    if failed := [f"{x.label}: {x.error}" for x in ranked if x.state is State.FAILED]:
        raise RunFailed("\n  ".join([f"{len(failed)} of {len(ranked)} trials failed.", *failed]))


def _ranked(trials: Sequence[Trial], metric: str, sign: int) -> list[Trial]:
    """Each point once. Ties go to the lower loss."""

    def rank(trial: Trial) -> tuple[int, float, float, int]:
        order = [State.FINISHED, State.PRUNED, State.FAILED].index(trial.state)
        if (score := _score(trial, metric)) is None:
            return order, math.inf, math.inf, trial.number
        return order, -sign * score, trial.last("best/val/loss") or 0, trial.number

    return sorted({trial.point: trial for trial in reversed(trials)}.values(), key=rank)


def _score(trial: Trial, metric: str) -> float | None:
    score = trial.last(metric)
    return score if score is not None and math.isfinite(score) else None


def _row(trial: Trial, *metrics: str) -> Sequence[object]:
    scores = map(trial.last, metrics)
    return trial.number + 1, trial.label, str(trial.state), *scores, trial.tags.get("device.actual")


def _command(trial: Trial) -> str:
    own = [x for x in trial.job.overrides if key_of(x).split(".")[0] not in ("sweep", "launcher")]
    threads = trial.tags.get("device.threads", "")
    if threads.isdecimal() and not trial.job.config.device.threads:  # for the very same weights
        own.append(f"device.threads={threads}")
    return f"{terminal.command()} {shlex.join(redacted(own))}"


def alert_to_fallback(placements: Collection[Placement]) -> None:
    """Prints an alert if any trial runs on a fallback device."""
    if used := sorted({placement.device for placement in placements if placement.fell_back}):
        terminal.alert(
            "FALLBACK", f"Trials run on {' and '.join(used)}, NOT on the device that they ask for."
        )
