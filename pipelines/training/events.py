"""What the loop tells its consumers. A callback is called with each of these."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Advanced:
    """A chunk of steps is done. Chunks follow the clock, so their lengths differ between runs."""

    step: int  # steps taken so far
    steps: int  # in this chunk
    seconds: float
    metrics: dict[str, float]  # means over this chunk
    waited: float = 0.0  # of the seconds, those in which the device waited for its data


@dataclass(frozen=True)
class Logged:
    """Means over the last `train.log_every` steps: the same in every run of an experiment."""

    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Validated:
    """The scores of this step's weights on the validation split."""

    step: int
    metrics: dict[str, float]
    is_best: bool


@dataclass(frozen=True)
class Settled:
    """Everything about this step has been told, so the run could be saved and resumed here."""

    step: int


Event = Advanced | Logged | Validated | Settled
Callback = Callable[[Event], bool | None]  # True stops the training at the event's step
