import datetime
from collections.abc import Sequence
from itertools import islice

from ropeway.conf.composer import Composer
from ropeway.pipelines import terminal
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun

_COLUMNS = ("Id", "Name", "Status", "Started", "Device", "Test score")


def main(composer: Composer, overrides: Sequence[str], limit: int) -> None:
    """Runs `runs`: prints a table of the experiment's newest runs."""
    tracking = composer.tracking(overrides)
    store = Store(tracking)
    if runs := list(islice(store.runs(), max(limit, 1))):
        terminal.show_table(_COLUMNS, map(_row, runs))
    else:
        terminal.say(f"No runs yet in the experiment {tracking.experiment} of {store.name}.")


def _row(run: StoredRun) -> Sequence[object]:
    device = run.tags.get("device.actual", "")
    if (replicas := run.tags.get("parallel.replicas", "1")) != "1":
        device += f" ×{replicas}"
    if run.tags.get("device.fell_back") == "true":
        device += f" (not {run.tags['device.requested']})"
    started = datetime.datetime.fromtimestamp(run.started).strftime("%m-%d %H:%M")
    score = run.metrics.get(f"test/{run.goal.headline}")
    tested = "" if score is None else f"{run.goal.headline} {terminal.cell(score)}"
    return run.id[:8], run.name, run.status, started, device, tested
