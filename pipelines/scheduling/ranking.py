"""The order of a sweep's trials by validation, and the winners that go on to publish."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from ropeway.conf.overrides import key_of
from ropeway.pipelines.scheduling.graph import Point, Trial
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking.goal import CHANGE_THE_LOSS, Goal
from ropeway.pipelines.tracking.identity import REPETITIONS


def common_goal(trials: Sequence[Trial]) -> Goal:
    """Returns the goal of the first trial that has scores."""
    nodes = [trial.scored for trial in trials]
    return next((x for x in nodes if {"test/loss", "best/val/loss"} & {*x.history}), nodes[0]).goal


def are_incomparable(trials: Sequence[Trial]) -> bool:
    """Returns whether the trials are judged by a loss that their own settings change."""
    meanings = {
        digest(x.job.config.model_dump(mode="json", include={*CHANGE_THE_LOSS})) for x in trials
    }
    return len(meanings) > 1 and common_goal(trials).monitor == "loss"


def configuration_of(trial: Trial) -> Point:
    """Returns a trial's point without its seed and fold, which only repeat a configuration."""
    return tuple(line for line in trial.point if key_of(line) not in REPETITIONS)


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """Returns the trials with the best first.

    Configurations are ordered by their mean score over seeds and folds, and a configuration's
    trials by their own scores. Ties go to the lower loss. A configuration with an unfinished trial
    comes later, because its mean may be luck.
    """
    if are_incomparable(trials):
        return sorted(trials, key=lambda trial: (not trial.has_finished, trial.number))
    goal = common_goal(trials)

    def costs(trial: Trial) -> tuple[float, float]:
        if (score := trial.scored.last(f"best/val/{goal.monitor}")) is None:
            return math.inf, math.inf
        return -goal.sign * score, trial.scored.last("best/val/loss") or 0

    repeats: dict[Point, list[Trial]] = defaultdict(list)
    for trial in trials:
        repeats[configuration_of(trial)].append(trial)

    def standing(group: list[Trial]) -> tuple[float, ...]:
        finished = [trial for trial in group if trial.has_finished]
        means = map(fmean, zip(*map(costs, finished or group), strict=True))
        return len(finished) < len(group), *means, group[0].number

    standings = {configuration: standing(group) for configuration, group in repeats.items()}

    def rank(trial: Trial) -> tuple[object, ...]:
        has_failed = any(node.error for node in trial.common_nodes)
        return not trial.has_finished, has_failed, standings[configuration_of(trial)], costs(trial)

    return sorted(trials, key=rank)


def best_of(trials: Sequence[Trial]) -> Trial | None:
    """Returns the best trial, or None if no finished one has a score that can rank it."""
    if are_incomparable(trials):
        return None
    best, metric = ranked(trials)[0], f"best/val/{common_goal(trials).monitor}"
    return best if best.has_finished and best.scored.last(metric) is not None else None


def contests(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Groups the trials that compete to publish to the same place, such as one model name."""
    groups: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        if stages := [node.stage.job.config.pipeline.stage for node in trial.winner_nodes]:
            groups[digest([stage.model_dump(mode="json") for stage in stages])].append(trial)
    return list(groups.values())


def winner_of(rivals: Sequence[Trial]) -> Trial | None:
    """Returns the trial of a contest that publishes. A trial without rivals needs no score."""
    return rivals[0] if len(rivals) == 1 else best_of(rivals)
