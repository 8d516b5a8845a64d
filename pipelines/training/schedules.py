"""Optax schedules. Each gives the share of `optimizer.lr` that a step uses."""

from collections import Counter
from typing import Annotated

import optax
from annotated_types import Ge, Le

from ropeway.conf.build import build
from ropeway.conf.schema import ScheduleConfig
from ropeway.ranges import Positive

Share = Annotated[float, Ge(0), Le(1)]


def constant() -> optax.Schedule:
    return optax.constant_schedule(1.0)


def cosine(steps: int, final: Share) -> optax.Schedule:
    return optax.cosine_decay_schedule(1.0, steps, alpha=final)


def step(steps: int, at: tuple[Share, ...], factor: Positive) -> optax.Schedule:
    drops = Counter(round(share * steps) for share in at)
    return optax.piecewise_constant_schedule(1.0, {when: factor**n for when, n in drops.items()})


def make_schedule(config: ScheduleConfig, total_steps: int) -> optax.Schedule:
    warmup = config.warmup_steps
    schedule = build(config, "schedule", steps=max(1, (config.horizon or total_steps) - warmup))
    if not warmup:
        return schedule
    rise = optax.linear_schedule(1 / (warmup + 1), 1.0, warmup)  # the first step moves too
    return optax.join_schedules([rise, schedule], [warmup])
