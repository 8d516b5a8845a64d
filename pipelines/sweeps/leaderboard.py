"""How a sweep ends: the ranking, the best trial's command, the plots and the failures."""

import json
import math
import shlex
from collections.abc import Collection, Sequence

from ropeway.conf.credentials import redacted
from ropeway.conf.overrides import key_of
from ropeway.conf.schema import Config
from ropeway.errors import RunFailed
from ropeway.pipelines import terminal
from ropeway.pipelines.formats import as_csv
from ropeway.pipelines.sweeps import plots
from ropeway.pipelines.sweeps.trial import State, Trial
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.stored import TRIALS_FILE
from ropeway.pipelines.workers.placing import Placement

_SHOWN = 20


def conclude(trials: Sequence[Trial], config: Config, parent: Run | None) -> None:
    """Raises if a trial has failed. Without a `parent`, nothing is recorded."""
    metric, sign = (
        f"best/val/{config.train.monitor}",
        1 if config.monitor_direction == "max" else -1,
    )

    def rank(trial: Trial) -> tuple[int, float, float]:
        score = trial.last(metric)
        order = [State.FINISHED, State.PRUNED, State.FAILED].index(trial.state)
        if score is None or math.isnan(score):
            return order, math.inf, math.inf
        return order, -sign * score, trial.last("best/val/loss") or 0

    ranked = sorted(
        {trial.point: trial for trial in reversed(trials)}.values(),
        key=lambda t: (*rank(t), t.number),
    )
    columns = ("#", "Trial", "State", metric, "test/accuracy", "Device")
    rows = [
        (
            t.number + 1,
            t.label,
            str(t.state),
            t.last(metric),
            t.last("test/accuracy"),
            t.tags.get("device.actual"),
        )
        for t in ranked
    ]
    terminal.say()
    terminal.show_table(columns, rows[:_SHOWN])
    if len(rows) > _SHOWN:
        terminal.say(
            f"The other {len(rows) - _SHOWN:,} are in the sweep's reports/leaderboard.csv."
        )
    best = ranked[0] if rank(ranked[0])[0] == 0 and math.isfinite(rank(ranked[0])[1]) else None
    terminal.say()
    if best:
        terminal.show_facts({"Best": f"{best.label}, by {metric}", "Repeat it": _command(best)})
    else:
        terminal.show_facts({"Best": "none: no finished trial has a validation score"})
    if parent:
        parent.text("reports/leaderboard.csv", as_csv(columns, rows))
        parent.text(TRIALS_FILE, json.dumps([trial.run_id for trial in ranked if trial.run_id]))
        if best:
            parent.tags({"sweep.best": best.label, "sweep.best_command": _command(best)})
            parent.metrics({metric: best.last(metric) or 0}, step=len(trials))
            plots.draw(parent, ranked, config.train.monitor)
    if failed := [
        f"{trial.label}: {trial.error}" for trial in ranked if trial.state is State.FAILED
    ]:
        raise RunFailed("\n  ".join([f"{len(failed)} of {len(ranked)} trials failed.", *failed]))


def _command(trial: Trial) -> str:
    own = [x for x in trial.job.overrides if key_of(x).split(".")[0] not in ("sweep", "launcher")]
    threads = trial.tags.get("device.threads", "")
    if threads.isdecimal() and not trial.job.config.device.threads:  # for the very same weights
        own.append(f"device.threads={threads}")
    return f"{terminal.command()} {shlex.join(redacted(own))}"


def alert_to_fallback(placements: Collection[Placement]) -> None:
    if used := sorted({placement.device for placement in placements if placement.fell_back}):
        terminal.alert(
            "FALLBACK", f"Trials run on {' and '.join(used)}, NOT on the device that they ask for."
        )
