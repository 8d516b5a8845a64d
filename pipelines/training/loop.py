"""The training loop, which runs chunks of steps on the target and yields events."""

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
from ropeway.pipelines.training.events import Advanced, Event, Logged, Settled, Validated
from ropeway.pipelines.training.feeding import Feed
from ropeway.pipelines.training.losses import reduce_terms
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.training.rules import Best, EarlyStopping, PlateauRule, PlateauState
from ropeway.pipelines.training.state import Weights

_CHUNK_SECONDS = 0.25  # long enough to hide the host's overhead, short enough to stay responsive


@dataclass
class Progress:
    """The loop's own state. Together with the `TrainState`, it is all that a resume needs."""

    step: int = 0  # the number of steps taken
    best: Best | None = None
    unlogged: list[dict[str, float]] = field(default_factory=list)  # metrics, a dict for each step
    stopped: bool = False  # whether early stopping or a callback has ended the training
    validated: int = 0  # the step of the last validation
    plateau: PlateauState = field(default_factory=PlateauState)


@dataclass(frozen=True)
class Validation:
    """How and how often the weights are scored, and the rules that act on the scores."""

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
    feed: Feed = Batches.chunk,
) -> Iterator[Event]:
    """Trains from `progress.step` to the last step, updates `progress`, and yields events.

    Call `trainer.start(state)` first. The consumer may set `progress.stopped`, and training then
    ends after the current chunk. The state can be read only between chunks, so a chunk ends at each
    validation and at every multiple of each interval in `pauses`, such as that of checkpoints.
    """
    program, total_steps = trainer.program, batches.total_steps
    validate_every = validation.every if validation else None
    lr_changes_every = validate_every if validation and validation.plateau else None

    def with_current_lr() -> Batches:
        return replace(batches, lr=batches.lr * progress.plateau.share)

    pauses = (validate_every, *pauses)
    chunks = Chunks(program, with_current_lr(), progress.step, pauses, lr_changes_every, feed)
    with closing(chunks):
        if validation and validation.at_start and progress.step == 0:
            yield _validate(trainer, progress, validation)
        while progress.step < total_steps and not progress.stopped:
            started = time.perf_counter()
            run_chunk, steps = chunks.next()
            data_wait = time.perf_counter() - started
            outputs = run_chunk()
            seconds = time.perf_counter() - started

            step_metrics = _metrics_by_step(outputs, steps)
            for metrics in step_metrics:
                progress.step += 1
                require_finite(metrics.get("loss", 0), "The loss", progress.step)
                progress.unlogged.append(metrics)
                if progress.step % log_every == 0:
                    yield _flush_metrics(progress)
            yield Advanced(progress.step, steps, seconds, _mean_metrics(step_metrics), data_wait)

            # `agree` takes the maximum over the hosts, so that all of them stay in lockstep.
            ideal_length = math.ceil(steps * _CHUNK_SECONDS / seconds)
            chunks.wanted_length, any_host_stopped = program.agree(ideal_length, progress.stopped)
            progress.stopped = bool(any_host_stopped)

            is_last = progress.step == total_steps or progress.stopped
            if is_last and progress.unlogged:
                yield _flush_metrics(progress)
            if validation and (progress.step % validation.every == 0 or is_last):
                yield _validate(trainer, progress, validation)
                chunks.batches = with_current_lr()
            yield Settled(progress.step)
            # A callback on one host may have asked to stop during those last events.
            progress.stopped = bool(program.agree(progress.stopped)[0])

    # Such a late stop comes after `is_last`, so the final log and validation may still be due.
    if progress.unlogged:
        yield _flush_metrics(progress)
    if validation and progress.validated < progress.step:
        yield _validate(trainer, progress, validation)


def _validate(trainer: Trainer, progress: Progress, validation: Validation) -> Validated:
    """Scores the current weights, and applies early stopping and the plateau rule to `progress`."""
    step, early_stopping = progress.step, validation.early_stopping
    weights = trainer.eval_weights()
    scores = validation.score(weights)
    require_finite(scores["loss"], "The validation loss", step)
    best = early_stopping.updated(progress.best, step, scores, weights)
    is_best = best.step == step
    if is_best:  # only the best weights are copied to the host
        best = replace(best, weights=trainer.to_host(weights))
    progress.best, progress.validated = best, step
    # The extra validation at the end of a run does not count towards a plateau. If it did, a run
    # that is resumed for more steps would differ from one that had all of them from the start.
    if validation.plateau and step % validation.every == 0:
        progress.plateau = validation.plateau.updated(progress.plateau, scores)
    progress.stopped |= early_stopping.out_of_patience(best)
    return Validated(step, scores, is_best=is_best)


def _metrics_by_step(outputs: Tree, steps: int) -> list[dict[str, float]]:
    """Reduces a chunk's outputs [steps * microbatches, replicas] to a dict for each step.

    A step's dict omits any entry whose total weight in that step is zero.
    """
    step_metrics: list[dict[str, float]] = [{} for _ in range(steps)]
    for name, terms in outputs.items():
        values, has_weight = reduce_terms(terms, steps)
        for step in np.flatnonzero(has_weight):
            step_metrics[step][name] = float(values[step])
    return step_metrics


def _flush_metrics(progress: Progress) -> Logged:
    event = Logged(progress.step, _mean_metrics(progress.unlogged))
    progress.unlogged = []
    return event


def _mean_metrics(step_metrics: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for metrics in step_metrics for name in metrics)
    return {name: fmean(x[name] for x in step_metrics if name in x) for name in names}


def require_finite(loss: float, what: str, step: int) -> None:
    """Raises `Diverged` if the loss is NaN or infinite. The message begins with `what`."""
    if not math.isfinite(loss):
        raise Diverged(
            f"{what} became {'NaN' if math.isnan(loss) else 'infinite'} at step {step}. "
            "Lower optimizer.lr, or set optimizer.clip_norm or schedule.warmup_steps. "
            "debug=nans names the layer.",
            step,
        )
