"""Optax schedules. Each maps a step to the factor by which `optimizer.lr` is multiplied."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated

import optax
from annotated_types import Ge, Le, Lt

from ropeway.ranges import Fraction, Natural, Positive

Portion = Annotated[float, Ge(0), Le(1)]  # unlike a `Fraction`, it may be 1


def constant() -> optax.Schedule:
    """Returns a schedule that is 1 at every step."""
    return optax.constant_schedule(1.0)


def cosine(steps: int, final: Portion) -> optax.Schedule:
    """Returns a schedule that falls from 1 to `final` along half a cosine."""
    return optax.cosine_decay_schedule(1.0, steps, alpha=final)


def step(steps: int, at: tuple[Portion, ...], factor: Positive) -> optax.Schedule:
    """Returns a schedule that is multiplied by `factor` at each fraction of the steps in `at`."""
    drops = Counter(round(fraction * steps) for fraction in at)
    return optax.piecewise_constant_schedule(1.0, {when: factor**n for when, n in drops.items()})


@dataclass(frozen=True)
class Plateau:
    """The settings of `schedule=plateau`.

    As a schedule it is always 1, because the loop lowers the learning rate, by a `PlateauRule`.
    """

    monitor: str
    factor: Annotated[Positive, Lt(1)]
    patience: Natural
    threshold: Fraction
    cooldown: Natural
    final: Portion

    def __call__(self, step: object) -> float:
        return 1.0


def after_warmup(schedule: optax.Schedule, warmup: int) -> optax.Schedule:
    """Returns a schedule that rises linearly for `warmup` steps, and then starts `schedule`."""
    if not warmup:
        return schedule
    rise = optax.linear_schedule(1 / (warmup + 1), 1.0, warmup)  # above 0 from the first step
    return optax.join_schedules([rise, schedule], [warmup])
