"""Times one device with one number of threads, in a process of its own."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from ropeway.conf.schema import DeviceConfig, Experiment
from ropeway.devices.agreement import relative_error
from ropeway.devices.choose import open_target, shard_state_on
from ropeway.devices.target import Target
from ropeway.errors import UserError
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.programs import Programs
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tasks.task import Predictions, Task
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.pretrained import Pretrained
from ropeway.pipelines.training.evaluation import Predictor
from ropeway.pipelines.training.programs import Trainer

Mode = Literal["inference", "training"]
_COMPARED_EXAMPLES = 256


@dataclass(frozen=True)
class Request:
    """What a fresh process is asked to time."""

    experiment: Experiment
    trained: Trained | None
    pretrained: Pretrained | None
    device: DeviceConfig
    replicas: int
    mode: Mode
    batch_sizes: tuple[int, ...]  # rising, since a process's peak memory never falls
    warmup: int
    steps: int
    trace: Path | None = None
    shards_state: bool = False
    taught_by: dict[str, Trained] | None = None


@dataclass(frozen=True, eq=False)
class Measurement:
    """The timings of one batch size."""

    batch_size: int
    compile_seconds: float
    latencies: np.ndarray  # [steps] seconds, from the host's batch to the host's results
    peak_bytes: int
    predictions: Predictions  # for the same examples and weights on every device

    @property
    def figures(self) -> dict[str, float]:
        """The speed, latency, compile time and memory, by metric name."""
        low, median, high, p95 = 1000 * np.percentile(self.latencies, [25, 50, 75, 95])
        speed = self.batch_size / float(self.latencies.mean())
        return {
            "examples_per_second": speed,
            "latency_median_ms": median,
            "latency_p95_ms": p95,
            "latency_iqr_ms": high - low,
            "compile_seconds": self.compile_seconds,
            "peak_memory_mib": self.peak_bytes / 2**20,
        }


@dataclass(frozen=True)
class Pair:
    """One case's measurements on the device (`ours`) and on the reference (`theirs`)."""

    threads: str  # the number of threads, or "default"
    ours: Measurement
    theirs: Measurement
    task: Task

    @cached_property
    def agreement(self) -> dict[str, float]:
        """How closely the device's predictions match the reference's, by metric name."""
        ours, theirs = self.ours.predictions, self.theirs.predictions
        # Untrained weights may give every example one label, so the labels alone show little.
        floats = [name for name, x in theirs.items() if x.dtype.kind == "f"]
        errors = {f"{name}_error": relative_error(ours[name], theirs[name]) for name in floats}
        if "logits" not in theirs:
            return errors
        differing = self.task.disagreement(ours["logits"], theirs["logits"], 0)
        return errors if differing is None else {"labels_agree": 1 - differing} | errors

    @property
    def metrics(self) -> dict[str, float]:
        ours, theirs = self.ours.figures, self.theirs.figures
        return {
            **ours,
            "ratio": ours["examples_per_second"] / theirs["examples_per_second"],
            **self.agreement,
            **{f"reference/{name}": x for name, x in theirs.items()},
        }


def measure(request: Request) -> list[Measurement]:
    """Opens the device, and times each batch size on it."""
    # A cached compilation would report the cache's time, not the compiler's.
    jax.config.update("jax_enable_compilation_cache", False)
    deterministic = request.experiment.train.deterministic
    with closing(open_target(request.device, request.replicas, deterministic)) as target:
        if request.shards_state:
            shard_state_on(target)
        assembly = Assembly.load(
            request.experiment, request.trained, request.pretrained, taught_by=request.taught_by
        )
        sized = (assembly.with_train(batch_size=size) for size in request.batch_sizes)
        return [measure_on(target, request, replace(each, cache=Cache())) for each in sized]


def timed_program(programs: Programs, mode: Mode) -> Trainer | Predictor:
    """Returns the program whose single steps are timed."""
    return programs.trainer(max_steps=1) if mode == "training" else programs.predictor(max_steps=1)


def measure_on(target: Target, request: Request, assembly: Assembly) -> Measurement:
    """Times an assembly's steps on a device that is open already."""
    programs = Programs(assembly, target)
    weights, batches = assembly.weights(), programs.batches()
    timed = timed_program(programs, request.mode)
    compile_seconds = timed.compile()
    if isinstance(timed, Trainer):
        timed.start(timed.step.initial_state(weights))
        compile_seconds += timed.compile_for(batches, 0)
        chunk = batches.chunk
    else:
        timed.program.write(weights)
        chunk = partial(timed.chunk, batches.split)  # type: ignore[assignment]

    def latency(step: int) -> float:
        arguments = chunk(range(step, step + 1))
        started = time.perf_counter()
        timed.program.run(*arguments)  # returns once the results are on the host
        return time.perf_counter() - started

    for step in range(request.warmup):
        latency(step)
    latencies = np.array([latency(request.warmup + step) for step in range(request.steps)])
    peak_bytes = target.peak_memory()
    if request.trace:  # separately from the timed steps, which the profiler would slow down
        with jax.profiler.trace(request.trace / f"batch_{batches.batch_size}"):
            for step in range(min(request.steps, 5)):
                latency(step)

    try:
        predictor = programs.predictor(max_steps=1)
        predictions = predictor(weights, batches.split.select(slice(_COMPARED_EXAMPLES)))
    except UserError:  # a task that cannot predict can still be timed as it trains
        predictions = {}
    return Measurement(batches.batch_size, compile_seconds, latencies, peak_bytes, predictions)
