"""The events that the training loop yields. A callback is called with each of them."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Advanced:
    """The event for a finished chunk of steps.

    The loop sizes chunks by their time, so their lengths differ from run to run.

    Attributes:
        step: The number of steps taken so far.
        steps: The number of steps in this chunk.
        seconds: The time that the chunk took.
        metrics: The means of the training metrics over the chunk.
        waited: How many of the seconds the device spent waiting for its data.

    Example:
        >>> event = ropeway.Advanced(step=100, steps=20, seconds=0.25, metrics={"loss": 0.7})
        >>> event.steps / event.seconds
        80.0
    """

    step: int
    steps: int
    seconds: float
    metrics: dict[str, float]
    waited: float = 0.0


@dataclass(frozen=True)
class Logged:
    """The event that comes every `train.log_every` steps, and after the last step.

    Attributes:
        step: The number of steps taken so far.
        metrics: The means of the training metrics since the last such event.

    Example:
        >>> def stop_when_fitted(event):
        ...     return isinstance(event, ropeway.Logged) and event.metrics["loss"] < 0.01
        >>> stop_when_fitted(ropeway.Logged(step=10, metrics={"loss": 0.7}))
        False
    """

    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Validated:
    """The event for a finished validation.

    Attributes:
        step: The number of steps taken so far.
        metrics: The scores on the validation split.
        is_best: Whether these weights are the best so far by `train.monitor`.

    Example:
        >>> def stop_when_good(event):
        ...     return isinstance(event, ropeway.Validated) and event.metrics["accuracy"] > 0.9
        >>> stop_when_good(ropeway.Validated(step=40, metrics={"accuracy": 0.95}, is_best=True))
        True
    """

    step: int
    metrics: dict[str, float]
    is_best: bool


@dataclass(frozen=True)
class Settled:
    """The last event of each chunk. The run can be saved and resumed at this point.

    Attributes:
        step: The number of steps taken so far.

    Example:
        >>> isinstance(ropeway.Settled(step=40), ropeway.Event)
        True
    """

    step: int


Event = Advanced | Logged | Validated | Settled
Callback = Callable[[Event], bool | None]  # True stops the training at the event's step
