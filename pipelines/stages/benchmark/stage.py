from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from annotated_types import MinLen

from ropeway.conf.ranges import Count, Natural
from ropeway.conf.schema import DeviceConfig, Experiment, OneOrMore
from ropeway.devices.choose import Reference
from ropeway.devices.target import Target, require
from ropeway.errors import UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.formats import as_csv
from ropeway.pipelines.processes import Worker
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.benchmark.measure import (
    Measurement,
    Mode,
    Request,
    measure,
    timed_program,
)
from ropeway.pipelines.stages.loading import load_setup
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store

Counts = Annotated[Annotated[tuple[Count, ...], MinLen(1)] | None, OneOrMore]
_COLUMNS = {
    "images_per_second": "Images/s",
    "latency_median_ms": "Median ms",
    "latency_p95_ms": "p95 ms",
    "latency_iqr_ms": "IQR ms",
    "compile_seconds": "Compile s",
    "peak_memory_mib": "Peak MiB",
}


@dataclass(frozen=True)
class Pair:
    threads: int | None
    ours: Measurement
    theirs: Measurement

    @property
    def comparison(self) -> dict[str, float]:
        speeds = [side.figures["images_per_second"] for side in (self.ours, self.theirs)]
        same = self.ours.logits.argmax(axis=1) == self.theirs.logits.argmax(axis=1)
        return {"ratio": speeds[0] / speeds[1], "labels_agree": float(np.mean(same))}

    @property
    def metrics(self) -> dict[str, float]:
        reference = {f"reference/{name}": x for name, x in self.theirs.figures.items()}
        return self.ours.figures | self.comparison | reference


class Benchmark:
    def __init__(
        self,
        *,
        mode: Mode,
        batch_sizes: Counts,
        threads: Counts,
        warmup: Natural,
        steps: Count,
        trace: bool,
        experiment: Experiment,
        from_run: str | None,
        device: DeviceConfig,
        target: Target,
        reference: Reference,
        store: Store,
    ) -> None:
        self.setup = load_setup(experiment, store, from_run).in_one_part()
        experiment = self.setup.experiment
        reference_setup = self.setup.with_train(precision=reference.precision)
        sizes = tuple(sorted(set(batch_sizes or [experiment.train.batch_size])))
        if trace:
            require(target, "trace", "pipeline.trace=true")
        for setup, side in (self.setup, target), (reference_setup, reference.target):
            require(side, "benchmark", "pipeline=benchmark")
            for size in sizes:
                try:
                    setup.with_train(batch_size=size).feed.check(side.info.replicas)
                except UserError as error:
                    key = "pipeline.batch_sizes" if batch_sizes else "train.batch_size"
                    raise UserError(str(error).replace("train.batch_size", key)) from error
            timed_program(setup.with_train(batch_size=sizes[0]), side, mode)
        self.ours = Request(
            experiment,
            self.setup.stored,
            self.setup.pretrained,
            device,
            target.info.replicas,
            mode,
            sizes,
            warmup,
            steps,
            None,
        )
        self.theirs = replace(
            self.ours,
            experiment=reference_setup.experiment,
            device=reference.device,
            replicas=reference.target.info.replicas,
        )
        self.threads, self.trace = threads or (device.threads,), trace
        self.labels = target.info.label(experiment.train.precision), reference.label
        timing = f"{mode}, {steps} steps after {warmup} to warm up"
        self.plan = self.setup.describe() | {"timing": timing, "reference": reference.label}

    def run(self, run: Run) -> dict[str, float]:
        reports.describe_inputs(run, self.setup)
        pairs: list[Pair] = []
        for threads in self.threads:
            name = f"trace/threads_{threads or 'default'}"
            ours = replace(self.ours, trace=run.journal.artifacts / name if self.trace else None)
            measured = [_in_a_fresh_process(request, threads) for request in (ours, self.theirs)]
            pairs += [Pair(threads, *both) for both in zip(*measured, strict=True)]
            if self.trace:
                with run.artifact(name):
                    pass
        for pair in pairs:
            heading = f"benchmark/threads_{pair.threads or 'default'}"
            run.metrics(
                {f"{heading}/{k}": x for k, x in pair.metrics.items()}, step=pair.ours.batch_size
            )
        self._tabulate(run, pairs)
        self._draw(run, pairs)
        fastest = max(pairs, key=lambda pair: pair.ours.figures["images_per_second"])
        results = {f"benchmark/{name}": x for name, x in fastest.metrics.items()}
        run.metrics(results)
        shown = ("images_per_second", "ratio", "labels_agree")
        return {f"benchmark/{name}": fastest.metrics[name] for name in shown}

    def _tabulate(self, run: Run, pairs: list[Pair]) -> None:
        columns = ("Device", "Threads", "Batch", *_COLUMNS.values(), "Ratio", "Same labels")
        rows = []
        for pair in pairs:
            versus = round(pair.comparison["ratio"], 2), f"{pair.comparison['labels_agree']:.1%}"
            sides = (self.labels[0], pair.ours, versus), ("reference", pair.theirs, ("", ""))
            for label, side, last in sides:
                figures = [
                    f"{x:.0f}" if x >= 100 else f"{x:.2f}"
                    for x in map(side.figures.__getitem__, _COLUMNS)
                ]
                rows.append(
                    (label, pair.threads or "default", side.batch_size, *figures, *map(str, last))
                )
        terminal.say()
        terminal.show_table(columns, rows)
        run.text("reports/benchmark.csv", as_csv(columns, rows))

    def _draw(self, run: Run, pairs: list[Pair]) -> None:
        with run.figure("reports/benchmark.png", 10, 3.8) as drawing:
            drawing.suptitle(
                f"{self.ours.mode.capitalize()}: {self.labels[0]} against {self.labels[1]}"
            )
            panels = {
                "images_per_second": "images a second",
                "latency_median_ms": "median latency, ms",
            }
            for axes, (name, title) in zip(drawing.subplots(1, 2), panels.items(), strict=True):
                for index, threads in enumerate(self.threads):
                    own = [pair.metrics for pair in pairs if pair.threads == threads]
                    for prefix, label, style in (
                        ("", "device", "o-"),
                        ("reference/", "reference", "x--"),
                    ):
                        values = [metrics[prefix + name] for metrics in own]
                        legend = f"{label}, threads: {threads or 'default'}"
                        axes.semilogx(
                            self.ours.batch_sizes, values, f"C{index % 10}{style}", label=legend
                        )
                axes.set_xticks(self.ours.batch_sizes, map(str, self.ours.batch_sizes))
                axes.minorticks_off()
                axes.set(xlabel="batch size", title=title, ylim=(0, None))
                axes.grid(alpha=0.3)
            axes.legend()


def _in_a_fresh_process(request: Request, threads: int | None) -> list[Measurement]:
    """JAX fixes its threads once for each process, and peak memory is a process's too."""
    request = replace(request, device=request.device.model_copy(update={"threads": threads}))
    worker = Worker()
    try:
        return worker.submit(measure, request).result()
    finally:
        worker.close()
