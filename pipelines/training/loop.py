"""The training loop. It hands the target chunks of steps, and yields what happened."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

from ropeway.devices.target import Program
from ropeway.errors import Diverged
from ropeway.pipelines.training.chunks import Chunks
from ropeway.pipelines.training.events import Advanced, Event, Logged, Settled, Validated
from ropeway.pipelines.training.feed import Feed
from ropeway.pipelines.training.selection import Best, Selection
from ropeway.pipelines.training.state import Arrays, Weights

_CHUNK_SECONDS = 0.25  # long enough to hide the host's share, short enough to stay responsive


@dataclass
class Position:
    """How far training has come: with the program's state, all that it needs to go on."""

    step: int = 0
    best: Best | None = None
    unlogged: list[dict[str, float]] = field(default_factory=list)  # one entry a step
    stopped: bool = False  # early, by patience or by a callback


def train(
    program: Program,
    feed: Feed,
    position: Position,
    selection: Selection,
    validate: Callable[[Weights], dict[str, float]] | None,
) -> Iterator[Event]:
    """Advance `position` to the end. A consumer may set `position.stopped` to end sooner."""
    validate_every = feed.train.validate_every or feed.steps_per_epoch
    parts = feed.train.accumulate
    pauses = validate_every, feed.train.checkpoint_every
    chunks = Chunks(feed, program.capacity // parts, position.step, pauses)
    while position.step < feed.total_steps and not position.stopped:
        started = time.perf_counter()
        clocks, batches = chunks.next()
        outputs, count = program.run(clocks, batches), len(clocks.step) // parts
        seconds = time.perf_counter() - started

        by_step = _by_step(outputs, count)
        for metrics in by_step:
            position.step += 1
            require_finite(metrics["loss"], "The loss", position.step)
            position.unlogged.append(metrics)
            if position.step % feed.train.log_every == 0:
                yield _logged(position)
        yield Advanced(position.step, count, seconds, _means(by_step))

        fitting = math.ceil(count * _CHUNK_SECONDS / seconds)
        chunks.length, stopped = program.agree(fitting, position.stopped)
        position.stopped = bool(stopped)
        ending = position.step == feed.total_steps or position.stopped
        if validate and (position.step % validate_every == 0 or ending):
            weights = program.read().result
            scores = validate(weights)
            require_finite(scores["loss"], "The validation loss", position.step)
            position.best = selection.updated(position.best, position.step, scores, weights)
            position.stopped |= selection.out_of_patience(position.best)
            yield Validated(position.step, scores, is_best=position.best.step == position.step)
        yield Settled(position.step)
        position.stopped = bool(program.agree(position.stopped)[0])  # one host's callback may stop
    if position.unlogged:
        yield _logged(position)


def _by_step(outputs: Arrays, count: int) -> list[dict[str, float]]:
    """Means over the parts and the replicas of each step."""
    columns = [x.reshape(count, -1).mean(axis=1, dtype=float).tolist() for x in outputs.values()]
    return [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]


def _logged(position: Position) -> Logged:
    event = Logged(position.step, _means(position.unlogged))
    position.unlogged = []
    return event


def _means(by_step: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(metrics[name] for metrics in by_step) for name in by_step[0]}


def require_finite(loss: float, what: str, step: int) -> None:
    if not math.isfinite(loss):
        raise Diverged(
            f"{what} became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}. "
            "Lower optimizer.lr, or set optimizer.clip_norm or schedule.warmup_steps.",
            step,
        )
