"""Optax schedules. Each gives the share of `optimizer.lr` that a step uses."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated

import optax
from annotated_types import Ge, Le, Lt

from ropeway.ranges import Fraction, Natural, Positive

Portion = Annotated[float, Ge(0), Le(1)]


def constant() -> optax.Schedule:
    """The whole rate at every step."""
    return optax.constant_schedule(1.0)


def cosine(steps: int, final: Portion) -> optax.Schedule:
    """Half a cosine, from the whole rate down to a `final` share of it."""
    return optax.cosine_decay_schedule(1.0, steps, alpha=final)


def step(steps: int, at: tuple[Portion, ...], factor: Positive) -> optax.Schedule:
    """A rate that is multiplied by `factor` after each of some shares of the steps."""
    drops = Counter(round(share * steps) for share in at)
    return optax.piecewise_constant_schedule(1.0, {when: factor**n for when, n in drops.items()})


@dataclass(frozen=True)
class Plateau:
    """A rate that is constant as far as the step can tell. The loop lowers it: see `plateau`."""

    monitor: str
    factor: Annotated[Positive, Lt(1)]
    patience: Natural
    threshold: Fraction
    cooldown: Natural
    final: Portion

    def __call__(self, step: object) -> float:
        return 1.0


def after_warmup(schedule: optax.Schedule, warmup: int) -> optax.Schedule:
    """A linear rise over `warmup` steps, and then the schedule from its start."""
    if not warmup:
        return schedule
    rise = optax.linear_schedule(1 / (warmup + 1), 1.0, warmup)  # the first step moves too
    return optax.join_schedules([rise, schedule], [warmup])
