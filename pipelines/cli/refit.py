"""The final fit: a run's experiment again, on its validation and test examples too."""

from collections.abc import Sequence

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import as_line, key_of, quoted
from ropeway.errors import UserError
from ropeway.pipelines.launch.from_run import locating, whole_config
from ropeway.pipelines.launch.running import execute
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.scheduling.command import Command
from ropeway.pipelines.scheduling.search.space import Space
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec, run_name
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import TRAIN_SHARE_TAG

_ON_ALL_ROWS = {
    "dataset.join_splits": True,
    "dataset.val_fraction": 0,
    "dataset.test_fraction": 0,
    "dataset.limit": None,
    "dataset.folds": None,
    "dataset.fold": None,
    "train.patience": None,
}


def main(composer: Composer, overrides: Sequence[str], run: str) -> None:
    """Runs `refit`: trains on all rows for as many epochs as a run's kept weights took."""
    store = Store(composer.tracking(locating(overrides)))
    original = store.find_weights(run)
    if not (kept := int(original.tags.get("weights.step", 0))):
        raise UserError(f"The weights that {original} kept took no training. Choose another run.")
    inherited = whole_config(store, original)
    if original.choice("schedule") == "plateau" and "schedule" not in map(key_of, overrides):
        raise UserError(
            f"{original} lowered its learning rate by validation data, and a final fit has none. "
            "Add schedule=cosine, or another schedule."
        )
    # An epoch now has more steps. The schedule is stretched alike, and so ends at the same rate.
    growth = 1 / float(original.tags.get(TRAIN_SHARE_TAG, 1))
    span = inherited.sections["schedule"]["horizon"] or int(original.tags["train.total_steps"])
    lengths = {"train.steps": round(kept * growth), "schedule.horizon": round(span * growth)}
    is_stretched = "train.epochs" not in map(key_of, overrides)
    settings = _ON_ALL_ROWS | (lengths if is_stretched else {})
    lines = [
        f"tracking.experiment={quoted(store.experiment_name(original))}",
        f"train.calibration_from={quoted(original.id)}",
        *(as_line(key, value) for key, value in settings.items()),
    ]
    given = {*map(key_of, overrides)}
    job = composer.job([*(x for x in lines if key_of(x) not in given), *overrides], inherited)
    terminal.say(f"Refitting {original}, which kept the weights of step {kept:,}, on all rows.")
    journal = Journal.new(job.config.tracking.dir)
    name = job.config.tracking.run_name or run_name(["refit", original.name], [], {}, journal.id)
    execute(Command(Space.of_one(job), RunSpec(journal, name, tags={"refits": original.id})))
