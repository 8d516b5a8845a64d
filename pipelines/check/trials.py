"""The single tests of the check. Each opens the device, and is called in a process of its own."""

import faulthandler
import fcntl
import io
import itertools
import multiprocessing
import operator
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from ropeway.allocator import keeping_freed_pages
from ropeway.conf.job import Job
from ropeway.conf.schema import DeviceConfig
from ropeway.devices.choose import Choice, Reference, open_target, opened_reference
from ropeway.devices.target import Target, peak_bytes
from ropeway.errors import RunFailed
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.programs import Programs
from ropeway.pipelines.check import arithmetic
from ropeway.pipelines.scheduling.runner import run_on
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec
from ropeway.pipelines.trained import checkpoints
from ropeway.pipelines.trained.base import sha256
from ropeway.pipelines.training import feeding, loop
from ropeway.pipelines.training.events import Advanced, Settled
from ropeway.pipelines.training.programs import Trainer
from ropeway.ranges import Precision

DEADLINE_MINUTES = 10
_TIMED_SECONDS, _WARMING_CHUNKS = 1.0, 3


@dataclass(frozen=True)
class Agreement:
    """The outcome of `pipeline=parity`."""

    why: str  # the reason that it fails, or empty
    worst: dict[str, float]  # the run's metrics
    tables: list[str]


@dataclass(frozen=True)
class Timing:
    """What training takes on a device."""

    batch_size: int
    examples_per_second: float
    operations_per_second: float
    compile_seconds: float
    estimated_bytes: int
    peak_bytes: int


@contextmanager
def _opened(
    device: DeviceConfig, replicas: int = 1, deterministic: bool = False
) -> Iterator[Target]:
    with (
        closing(open_target(device, replicas, deterministic)) as target,
        redirect_stdout(io.StringIO()),
    ):
        _set_deadline(target)
        yield target


def _set_deadline(target: Target) -> None:
    """Makes a worker say where it crashed, and end if it hangs. Ranks have their own limits."""
    if multiprocessing.parent_process() and "jit" in target.info.capabilities:
        faulthandler.enable()
        faulthandler.dump_traceback_later(60 * DEADLINE_MINUTES, exit=True)


def parity(device: DeviceConfig, replicas: int, jobs: Sequence[Job]) -> list[Agreement]:
    """Runs jobs of `pipeline=parity` that share their reference."""
    with _opened(device, replicas) as target, opened_reference(jobs[0]) as reference:
        choice, cache = Choice(target, device, target.info.name, {}), Cache()
        return [_agreement(job, choice, reference, cache) for job in jobs]


def _agreement(job: Job, choice: Choice, reference: Reference | None, cache: Cache) -> Agreement:
    with tempfile.TemporaryDirectory() as folder:
        journal, mismatch = Journal.new(Path(folder)), ""
        try:
            run_on(job, RunSpec(journal, "check"), choice, reference, cache=cache)
        except RunFailed as error:
            mismatch = str(error)
        files = (journal.artifacts / f"reports/{name}.md" for name in ("operators", "parity"))
        texts = (file.read_text(encoding="utf-8") for file in files if file.exists())
        worst = {key: max(points.values()) for key, points in dict(journal.history()).items()}
        return Agreement(mismatch, worst, [text[text.index("\n| ") + 1 :] for text in texts])


def final_weights(device: DeviceConfig, job: Job, checkpoint: Path) -> str:
    """Trains with deterministic kernels, and returns the hash of the last weights.

    It resumes from the checkpoint if that exists, and otherwise writes it halfway.
    """
    with _opened(device, deterministic=True) as target:
        assembly = Assembly.load(job.config.experiment)
        programs = Programs(assembly, target)
        trainer, batches = programs.trainer(), programs.batches()
        if checkpoint.exists():
            start = checkpoints.load([checkpoint], trainer.step.state_shapes())
        else:
            state = trainer.step.initial_state(assembly.weights())
            start = checkpoints.Checkpoint(state, loop.Progress())
        trainer.start(start.state)
        half = batches.total_steps // 2
        for event in loop.train(trainer, batches, start.progress, pauses=(half,)):
            if isinstance(event, Settled) and event.step == half:
                saved = checkpoints.Checkpoint(trainer.read(), start.progress)
                checkpoints.save(checkpoint, saved, checkpoint.parent)
        return sha256(trainer.read().weights)


def peak_rate(device: DeviceConfig, precision: Precision) -> float:
    """Returns the device's operations a second."""
    with _opened(device) as target:
        return arithmetic.peak_rate(target, precision)


def timing(device: DeviceConfig, job: Job, turns: Path) -> Timing:
    """Times the training loop for a second.

    Processes that lock the same file compile side by side, and each is timed while the others rest.
    """
    with turns.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with _opened(device) as target, keeping_freed_pages():
            assembly = Assembly.load(job.config.experiment)
            programs = Programs(assembly, target)
            # Every step has one shape, so that one compilation and one count hold for all.
            batches = programs.batches().in_one_shape(assembly.total_steps, 1)
            trainer = Trainer(target, programs.step(), batches)
            plain = replace(trainer.step, rewrite=operator.call)
            traced = jax.make_jaxpr(plain)(trainer.shapes, *batches.first())
            compile_seconds, program = trainer.compile(), trainer.program
            needed = programs.footprint().with_peak(peak_bytes(program)).total
            trainer.start(trainer.step.initial_state(assembly.weights()))
            wish = job.config.train.data_on_device
            feed, held = feeding.choose(batches, target, program, needed, wish)
            faulthandler.cancel_dump_traceback_later()
            fcntl.flock(lock, fcntl.LOCK_UN)
            fcntl.flock(lock, fcntl.LOCK_EX)
            _set_deadline(target)
            rate = _steps_per_second(loop.train(trainer, batches, loop.Progress(), feed=feed))
            size, operations = batches.batch_size, arithmetic.operations(traced)
            memory = needed + held, target.peak_memory()
            return Timing(size, rate * size, rate * operations, compile_seconds, *memory)


def _steps_per_second(events: Iterator[object]) -> float:
    chunks, steps, seconds = (x for x in events if isinstance(x, Advanced)), 0, 0.0
    for chunk in itertools.islice(chunks, _WARMING_CHUNKS, None):
        steps, seconds = steps + chunk.steps, seconds + chunk.seconds
        if seconds > _TIMED_SECONDS:
            break
    return steps / seconds
