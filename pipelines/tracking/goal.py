"""The metrics that a run is judged by. The task gives them, and the run's tags store them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ropeway.errors import UserError, suggest
from ropeway.ranges import SIGNS, Direction

TAG_PREFIX = "goal."
_LOWER = re.compile(r"(.*_)?(loss(es)?|errors?|mae|mse|rmse|nll|perplexity)")
_HIGHER = re.compile(r"(.*_)?(accuracy|f1|precision|recall|auc|r2|m?iou|psnr|ssim)")


# The prefixes of the settings that change what a validation loss measures.
CHANGE_THE_LOSS = ("task", "objective", "teachers")
INCOMPARABLE = (
    "the settings that differ change the loss itself, so it cannot rank them. Name another metric, "
    "in train.monitor or in `compare --metric`"
)


def usual_direction(name: str) -> Direction | None:
    """Returns which way a metric is better, or None if its name does not tell."""
    return "min" if _LOWER.fullmatch(name) else "max" if _HIGHER.fullmatch(name) else None


@dataclass(frozen=True)
class Goal:
    """The metric that chooses the weights, and which way each metric is better."""

    monitor: str
    headline: str  # the task's first metric, which listings show
    directions: Mapping[str, Direction | None]  # None where the task does not say

    @classmethod
    def of(cls, tags: Mapping[str, str], settings: Mapping[str, object]) -> "Goal":
        """Reads a run's goal from its tags, or presumes it if no task has set them."""
        if f"{TAG_PREFIX}monitor" not in tags:
            return cls.presumed(settings)
        monitor, headline = tags[f"{TAG_PREFIX}monitor"], tags[f"{TAG_PREFIX}headline"]
        return cls(monitor, headline, json.loads(tags[f"{TAG_PREFIX}directions"]))

    @classmethod
    def presumed(cls, settings: Mapping[str, object]) -> "Goal":
        """Returns what flat settings say of a job that has not built its task, or that has none."""
        monitor = str(settings.get("train.monitor"))
        monitor = "accuracy" if monitor == "None" else monitor
        directions = {monitor: usual_direction(monitor)}
        for key, best in settings.items():
            if own_metric := re.fullmatch(r"metrics\.(.+)\.best", key):
                directions[own_metric[1]] = next((way for way in SIGNS if way == best), None)
        return cls(monitor, "accuracy", directions)

    @property
    def tags(self) -> dict[str, str]:
        return {
            f"{TAG_PREFIX}monitor": self.monitor,
            f"{TAG_PREFIX}headline": self.headline,
            f"{TAG_PREFIX}directions": json.dumps(self.directions),
        }

    @property
    def direction(self) -> Direction:
        return self.directions[self.monitor] or "max"

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that turns a monitored score into one where larger is better."""
        return SIGNS[self.direction]


def check_metric(key: str, name: str, directions: Mapping[str, Direction | None]) -> Direction:
    """Returns which way a setting's metric is better, and refuses it if the task cannot say."""
    if name not in directions:
        raise UserError(f"{key}={name} is not a metric of this task. {suggest(name, directions)}")
    if (direction := directions[name]) is None:
        raise UserError(
            f"{key}={name}: the task does not say which way that is better. "
            f'Give its class `directions = {{"{name}": "min"}}`, or "max".'
        )
    return direction
