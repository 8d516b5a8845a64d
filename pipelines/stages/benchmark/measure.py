"""Timing one device with one number of threads, in a process of its own."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from ropeway.conf.schema import DeviceConfig, Experiment
from ropeway.devices.agreement import relative_error
from ropeway.devices.choose import open_target
from ropeway.devices.target import Program, Target, Tree
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.training.pretrained import Pretrained
from ropeway.pipelines.training.setup import Setup
from ropeway.pipelines.training.weights_file import StoredWeights

Mode = Literal["inference", "training"]
_COMPARED_EXAMPLES = 256


@dataclass(frozen=True)
class Request:
    experiment: Experiment
    stored: StoredWeights | None
    pretrained: Pretrained | None
    device: DeviceConfig
    replicas: int
    mode: Mode
    batch_sizes: tuple[int, ...]  # rising, since a process's peak memory never falls
    warmup: int
    steps: int
    trace: Path | None = None


@dataclass(frozen=True, eq=False)
class Measurement:
    batch_size: int
    compile_seconds: float
    latencies: np.ndarray  # [steps] seconds, from the host's batch to the host's results
    peak_bytes: int
    logits: np.ndarray  # of the same examples and weights on every device

    @property
    def figures(self) -> dict[str, float]:
        low, median, high, p95 = 1000 * np.percentile(self.latencies, [25, 50, 75, 95])
        return {
            "images_per_second": self.batch_size / float(self.latencies.mean()),
            "latency_median_ms": median,
            "latency_p95_ms": p95,
            "latency_iqr_ms": high - low,
            "compile_seconds": self.compile_seconds,
            "peak_memory_mib": self.peak_bytes / 2**20,
        }


@dataclass(frozen=True)
class Pair:
    threads: str  # their number, or "default"
    ours: Measurement
    theirs: Measurement

    @property
    def metrics(self) -> dict[str, float]:
        ours, theirs = self.ours, self.theirs
        return {
            **ours.figures,
            "ratio": ours.figures["images_per_second"] / theirs.figures["images_per_second"],
            "labels_agree": float(np.mean(ours.logits.argmax(1) == theirs.logits.argmax(1))),
            # Untrained weights may give every example one label, which then shows little.
            "logits_error": relative_error(ours.logits, theirs.logits),
            **{f"reference/{name}": x for name, x in theirs.figures.items()},
        }


def measure(request: Request) -> list[Measurement]:
    # A cached compilation would report the cache's time, not the compiler's.
    jax.config.update("jax_enable_compilation_cache", False)
    deterministic = request.experiment.train.deterministic
    with closing(open_target(request.device, request.replicas, deterministic)) as target:
        setup = Setup.load(request.experiment, request.stored, request.pretrained)
        return [
            _measure(request, setup.with_train(batch_size=n), target) for n in request.batch_sizes
        ]


def timed_program(setup: Setup, target: Target, mode: Mode) -> Program:
    if mode == "inference":
        setup.feed.check(target.info.replicas)
        return setup.evaluator_on(target, max_steps=1).program
    step = setup.step_for(target)
    return target.load(step, setup.feed.signature(step.state_shapes(), max_steps=1))


def _measure(request: Request, setup: Setup, target: Target) -> Measurement:
    weights, training = setup.weights(), request.mode == "training"
    evaluate = setup.evaluator_on(target, max_steps=1)
    program = timed_program(setup, target, request.mode) if training else evaluate.program
    started = time.perf_counter()
    program.compile()
    compile_seconds = time.perf_counter() - started
    program.write(setup.step_for(target).initial_state(weights) if training else weights)

    def latency(step: int) -> float:
        clock, batch = setup.feed.chunk(range(step, step + 1))
        shared: Tree = clock if training else ()
        started = time.perf_counter()
        program.run(shared, batch)  # returns once the results are on the host
        return time.perf_counter() - started

    for step in range(request.warmup):
        latency(step)
    latencies = np.array([latency(request.warmup + step) for step in range(request.steps)])
    peak_bytes = target.peak_memory()
    if request.trace:  # apart from the timed steps, which the profiler would slow down
        with jax.profiler.trace(request.trace / f"batch_{setup.feed.train.batch_size}"):
            for step in range(min(request.steps, 5)):
                latency(step)

    if training:
        evaluate.program.compile()
    train = setup.data.train
    logits = evaluate(weights, Split(train.examples, train.rows[:_COMPARED_EXAMPLES])).logits
    return Measurement(setup.feed.train.batch_size, compile_seconds, latencies, peak_bytes, logits)
