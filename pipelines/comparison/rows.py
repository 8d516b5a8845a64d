"""Grouping runs that differ only in their seed or fold."""

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ropeway.pipelines.comparison.statistics import Scores
from ropeway.pipelines.migrations.runs import ADDED_PARAMS
from ropeway.pipelines.tracking.identity import INCIDENTAL, REPETITIONS
from ropeway.pipelines.tracking.stored import PLACES_TAG, StoredRun

_IGNORED_PREFIXES = (*INCIDENTAL, "resume.", "device.threads", "task._target_")
_IGNORED_KEYS = (*REPETITIONS, "tracking", "launcher", "sweep")


@dataclass(frozen=True)
class Row:
    """The runs that have the same settings, one for each seed and fold."""

    settings: dict[str, str]  # only those that differ between rows
    runs: dict[str, StoredRun]  # by seed, or by seed and fold: "0/3" is seed 0 and fold 3
    run_ids: frozenset[str]  # includes repeats of a seed, which `runs` leaves out

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items() if value) or "all"

    @property
    def folds(self) -> int | None:
        """The number of folds, if the row is a cross-validation."""
        folds = next(iter(self.runs.values())).params.get("dataset.folds", "")
        return int(folds) if folds.isdecimal() else None

    def scored(self, metric: str) -> list[StoredRun]:
        """Returns the complete runs that have a finite value of the metric."""
        complete = filter(is_complete, self.runs.values())
        return [run for run in complete if math.isfinite(run.metrics.get(metric, math.nan))]

    def scores(self, metric: str) -> Scores:
        """Returns a score for each seed or, in a cross-validation, for each fold.

        A fold's score is its mean over seeds, since more seeds bring no more data.
        """
        found = defaultdict[str, list[float]](list)
        for run in self.scored(metric):
            fold = f"{run.params.get('dataset.fold')} of {self.folds}"
            found[fold if self.folds else run.params.get("seed", "")].append(run.metrics[metric])
        return Scores({unit: fmean(values) for unit, values in found.items()}, self.folds)

    @property
    def failed(self) -> int:
        return sum(run.status in ("FAILED", "KILLED") for run in self.runs.values())


def is_complete(run: StoredRun) -> bool:
    """Returns whether a run finished without being pruned."""
    return run.status == "FINISHED" and not run.was_pruned


def group(runs: Sequence[StoredRun]) -> list[Row]:
    """Groups runs that differ only in their seed or fold into rows.

    Of two runs with the same settings, seed and fold, the newest complete one counts.
    """
    ordered = sorted(runs, key=lambda run: (is_complete(run), run.started))
    settings = [_settings(run) for run in ordered]
    # A setting that is newer than a run counts as unset there.
    unset = {key: "None" for own in settings for key, value in own.items() if value == "None"}
    settings = [unset | own for own in settings]
    keys = _distinguishing_keys(settings)
    members: dict[tuple[str, ...], list[StoredRun]] = {}
    for run, own in zip(ordered, settings, strict=True):
        members.setdefault(tuple(own.get(key, "") for key in keys), []).append(run)
    return [
        Row(
            dict(zip(keys, values, strict=True)),
            {"/".join(_repetition(run)): run for run in alike},
            frozenset(run.id for run in alike),
        )
        for values, alike in members.items()
    ]


def _repetition(run: StoredRun) -> list[str]:
    return [run.params[key] for key in REPETITIONS if run.params.get(key, "None") != "None"]


def _settings(run: StoredRun) -> dict[str, str]:
    """Returns the settings by which a run is assigned to a row."""
    settings = {
        key: value
        for key, value in run.params.items()
        if not key.startswith(_IGNORED_PREFIXES) and key not in _IGNORED_KEYS
    }
    settings = dict(settings.items() - ADDED_PARAMS.items())
    # Use the resolved task and monitor, so that `auto`, a default and an absent key compare equal.
    if "goal.monitor" in run.tags or "task._target_" not in run.params or run.has_scores:
        settings["task"] = run.tags.get("task.actual", "classification")
        settings["train.monitor"] = run.goal.monitor
    if "dataset.path" in run.params:
        settings["dataset.path"] = run.params["dataset.path"]
    for number in range(1, run.resumes + 1):  # a resume can change the length, but not the params
        pairs = (
            line.partition("=")[::2]
            for line in shlex.split(run.tags.get(f"resume.{number}.overrides", ""))
        )
        settings |= {key: value for key, value in pairs if key in ("train.epochs", "train.steps")}
    return settings


def _distinguishing_keys(settings: Sequence[dict[str, str]]) -> list[str]:
    """Returns the keys whose values differ, except those that follow from a group's option."""

    def variety(*keys: str) -> int:
        return len({tuple(own.get(key) for key in keys) for own in settings})

    differing = sorted(key for key in {key for own in settings for key in own} if variety(key) > 1)
    return [
        key
        for key in differing
        if (option := key.partition(".")[0]) == key
        or option not in differing
        or variety(option, key) > variety(option)
    ]


def warnings_about(runs: Sequence[StoredRun]) -> list[str]:
    """Returns a warning for each thing that makes these runs hard to compare.

    It looks for different data or code, a change of device, and pruned or running runs.
    """
    found = []
    for tag, what in ("data.sha256", "data"), ("code.sha256", "code or package versions"):
        if len(kinds := {run.tags[tag]: run for run in runs if tag in run.tags}) > 1:
            first, second, *_ = kinds.values()
            found.append(f"The runs used different {what}, such as {first} and {second}.")
    if moved := [run for run in runs if run.tags.get("device.fell_back") == "true"]:
        tags = moved[0].tags
        found.append(
            f"{len(moved)} of the runs fell back to another device: {moved[0]} asked for "
            f"{tags['device.requested']} and ran on {tags['device.actual']}."
        )
    for run in runs:
        if len({device.partition(" ")[0] for device in run.devices}) > 1:
            found.append(f"{run} moved between devices: {run.tags[PLACES_TAG]}.")
    if left_out := sum(run.status == "RUNNING" or run.was_pruned for run in runs):
        found.append(
            f"{left_out} of the runs were pruned or are still running, and have no score here."
        )
    return found
