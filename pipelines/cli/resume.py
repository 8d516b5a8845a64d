"""Continuing a stored run."""

import re
from collections.abc import Sequence

from ropeway.conf.composer import Composer
from ropeway.conf.job import Job
from ropeway.conf.overrides import as_line, key_of
from ropeway.conf.scheduler import is_follower
from ropeway.errors import UserError
from ropeway.pipelines.launch.from_run import locating, whole_config
from ropeway.pipelines.launch.running import execute
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.scheduling.command import Command
from ropeway.pipelines.scheduling.search.space import Space
from ropeway.pipelines.tracking.identity import differences, experiment_settings, settings
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.registry import REGISTERED_TAG
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import MIXED_TAG, StoredRun, can_resume

_LENGTH = ("train.epochs", "train.steps", "train.min_steps", "schedule.horizon")


def main(composer: Composer, overrides: Sequence[str], run: str) -> None:
    """Runs `resume`: continues a stored training run, perhaps on another device or for longer."""
    store = Store(composer.tracking(locating(overrides)))
    lengthens = bool({*map(key_of, overrides)} & {*_LENGTH})
    looks_for_nans = any(re.match(r"\+?debug(=.*nans|\.nans)", line) for line in overrides)

    def can_go_on(each: StoredRun) -> bool:
        is_sound = can_resume(each.tags) or (looks_for_nans and "diverged_at" in each.tags)
        return is_sound and (lengthens or each.status != "FINISHED")

    stored = store.find(run, can_go_on, "training run" if lengthens else "unfinished training run")
    if run == "latest":
        terminal.say(f"The latest run to resume is {stored}.")
    if "resumable" not in stored.tags:
        raise UserError(
            f"{stored} is not a training run that got under way. Run its command again."
        )
    if not is_follower():
        store.require_dead(stored)
    if stored.status == "FINISHED" and "stopped_early_at" in stored.tags:
        raise UserError(f"{stored} finished by stopping early, so it has nothing left to do.")
    if REGISTERED_TAG in stored.tags:
        raise UserError(
            f"{stored} is in the model registry, where its weights must not change. "
            f"Start a new run with model.pretrained={stored.id}."
        )
    if stored.status == "FINISHED" and not lengthens:
        raise UserError(f"{stored} has finished. To train for longer, add train.epochs=N.")

    inherited = whole_config(store, stored)
    overrides = [*overrides, *_trust_in_data(store, stored)]
    if corrections := store.corrections(stored):
        terminal.warn(
            f"{stored} began with an earlier release, and goes on with the corrected behaviour: "
            f"{'; '.join(corrections)}."
        )
    before, job = composer.job(locating(overrides), inherited), composer.job(overrides, inherited)
    if _length_changed(before, job) and job.config.schedule.horizon is None:
        job = composer.job(
            [*overrides, f"schedule.horizon={stored.tags['train.total_steps']}"], inherited
        )
    changes = differences(*(experiment_settings(each.config) for each in (before, job)))
    if refused := [text for key, text in changes.items() if key not in _LENGTH]:
        raise UserError(
            f"That would make {stored.name} another experiment: {'; '.join(refused)}. "
            "Remove it, or start a new run."
        )
    # A run that continues with other settings must not be reused for its original ones.
    settings_changed = settings(before.config) != settings(job.config)
    is_mixed = settings_changed and "identity.settings" in stored.tags
    tags = {MIXED_TAG: "settings"} if is_mixed else {}
    journal = Journal.new(job.config.tracking.dir)
    execute(Command(Space.of_one(job), RunSpec(journal, stored.name, resumes=stored, tags=tags)))


def _length_changed(before: Job, after: Job) -> bool:
    trains = before.config.train, after.config.train
    return len({(x.epochs, x.steps, x.min_steps) for x in trains}) > 1


def _trust_in_data(store: Store, run: StoredRun) -> list[str]:
    """Returns the override, if any, with which a run's splits were cut as if its data were new."""
    if "data" not in store.config(run)["tracking"]["trust"]:
        return []
    return [as_line("tracking.trust", sorted({"data", *store.tracking.trust}))]
