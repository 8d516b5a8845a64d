"""The training loop. It hands the target chunks of steps, and yields what happened."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from ropeway.devices.target import Tree
from ropeway.errors import Diverged
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.chunks import Chunks
from ropeway.pipelines.training.early_stopping import Best, EarlyStopping
from ropeway.pipelines.training.events import Advanced, Event, Logged, Settled, Validated
from ropeway.pipelines.training.losses import merged
from ropeway.pipelines.training.plateau import PlateauRule, PlateauState
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.training.state import Weights

_CHUNK_SECONDS = 0.25  # long enough to hide the host's share, short enough to stay responsive


@dataclass
class Progress:
    """How far training has come: with the program's state, all that it needs to go on."""

    step: int = 0
    best: Best | None = None
    unlogged: list[dict[str, float]] = field(default_factory=list)  # one entry a step
    stopped: bool = False  # early, by patience or by a callback
    validated: int = 0  # the step of the last validation
    plateau: PlateauState = field(default_factory=PlateauState)


@dataclass(frozen=True)
class Validation:
    """How weights are scored, how often, and what follows from their scores."""

    score: Callable[[Weights], dict[str, float]]
    every: int  # steps
    early_stopping: EarlyStopping = field(default_factory=EarlyStopping)
    at_start: bool = False  # whether the initial weights are scored too
    plateau: PlateauRule | None = None


def train(
    trainer: Trainer,
    batches: Batches,
    progress: Progress,
    validation: Validation | None = None,
    *,
    log_every: int = 10,
    pauses: tuple[int | None, ...] = (),
) -> Iterator[Event]:
    """Advances `progress` to the end, from the state that the trainer was started with.

    A consumer may set `progress.stopped`, and training then ends with the chunk that is done.
    A chunk ends at each validation and at every multiple of each of `pauses`.
    """
    program, total = trainer.program, batches.total_steps
    pauses = validation.every if validation else None, *pauses
    rate_may_change = validation.every if validation and validation.plateau else None

    def at_present_rate() -> Batches:
        return replace(batches, lr=batches.lr * progress.plateau.share)

    with closing(
        Chunks(program, at_present_rate(), progress.step, pauses, rate_may_change)
    ) as chunks:
        if validation and validation.at_start and progress.step == 0:
            yield _validated(trainer, progress, validation)
        while progress.step < total and not progress.stopped:
            started = time.perf_counter()
            run_chunk, count = chunks.next()
            waited = time.perf_counter() - started
            outputs = run_chunk()
            seconds = time.perf_counter() - started

            by_step = _by_step(outputs, count)
            for metrics in by_step:
                progress.step += 1
                require_finite(metrics.get("loss", 0), "The loss", progress.step)
                progress.unlogged.append(metrics)
                if progress.step % log_every == 0:
                    yield _logged(progress)
            yield Advanced(progress.step, count, seconds, _means(by_step), waited)

            fitting = math.ceil(count * _CHUNK_SECONDS / seconds)
            chunks.length, stopped = program.agree(fitting, progress.stopped)
            progress.stopped = bool(stopped)
            is_last = progress.step == total or progress.stopped
            if is_last and progress.unlogged:
                yield _logged(progress)
            if validation and (progress.step % validation.every == 0 or is_last):
                yield _validated(trainer, progress, validation)
                chunks.batches = at_present_rate()
            yield Settled(progress.step)
            # One host's callback may have asked to stop.
            progress.stopped = bool(program.agree(progress.stopped)[0])
    # A stop that was asked for after the last validation, or once the step had settled.
    if progress.unlogged:
        yield _logged(progress)
    if validation and progress.validated < progress.step:
        yield _validated(trainer, progress, validation)


def _validated(trainer: Trainer, progress: Progress, validation: Validation) -> Validated:
    step, rule = progress.step, validation.early_stopping
    weights = trainer.eval_weights()
    scores = validation.score(weights)
    require_finite(scores["loss"], "The validation loss", step)
    best = rule.updated(progress.best, step, scores, weights)
    if best.step == step:  # only now do they leave the device
        best = replace(best, weights=trainer.fetched(weights))
    progress.best, progress.validated = best, step
    # One that only ends a run does not count, or a longer resume would differ from a long run.
    if validation.plateau and step % validation.every == 0:
        progress.plateau = validation.plateau.updated(progress.plateau, scores)
    progress.stopped |= rule.out_of_patience(best)
    return Validated(step, scores, is_best=best.step == step)


def _by_step(outputs: Tree, count: int) -> list[dict[str, float]]:
    """Each entry's mean over a step's microbatches and replicas, if anything in it had weight."""
    by_step: list[dict[str, float]] = [{} for _ in range(count)]
    for name, terms in outputs.items():
        values, has_weight = merged(terms, count)
        for step in np.flatnonzero(has_weight):
            by_step[step][name] = float(values[step])
    return by_step


def _logged(progress: Progress) -> Logged:
    event = Logged(progress.step, _means(progress.unlogged))
    progress.unlogged = []
    return event


def _means(by_step: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for metrics in by_step for name in metrics)
    return {name: fmean(x[name] for x in by_step if name in x) for name in names}


def require_finite(loss: float, what: str, step: int) -> None:
    """Ends a run that has diverged."""
    if not math.isfinite(loss):
        raise Diverged(
            f"{what} became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}. "
            "Lower optimizer.lr, or set optimizer.clip_norm or schedule.warmup_steps. "
            "debug=nans names the layer.",
            step,
        )
