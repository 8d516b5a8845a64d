"""The stage that times a device beside the reference."""

from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Annotated

from annotated_types import MinLen

from ropeway.conf.schema import DeviceConfig, Experiment, OneOrMore
from ropeway.devices.choose import Reference
from ropeway.devices.target import Target, require
from ropeway.errors import UserError
from ropeway.pipelines.assembly.programs import Programs
from ropeway.pipelines.stages import reports
from ropeway.pipelines.stages.benchmark import report
from ropeway.pipelines.stages.benchmark.measure import (
    Measurement,
    Mode,
    Pair,
    Request,
    measure,
    timed_program,
)
from ropeway.pipelines.stages.loading import assemble
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.system.processes import Worker
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.ranges import Count, Natural

Counts = Annotated[Annotated[tuple[Count, ...], MinLen(1)] | None, OneOrMore]


class Benchmark:
    """The stage that times single steps for each batch size and thread count."""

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
        cache: Cache,
    ) -> None:
        self.assembly = assemble(experiment, store, cache, from_run).without_accumulation()
        experiment = self.assembly.experiment
        precise = self.assembly.with_train(precision=reference.precision)
        self.plan = reports.plan_of(self.assembly)
        sizes = tuple(sorted(set(batch_sizes or [experiment.train.batch_size])))
        if trace:
            require(target, "trace", "pipeline.trace=true")
        for assembly, side in (self.assembly, target), (precise, reference.target):
            require(side, "benchmark", "pipeline=benchmark")
            for size in sizes:
                try:
                    Programs(assembly.with_train(batch_size=size), side).batches()
                except UserError as error:
                    key = "pipeline.batch_sizes" if batch_sizes else "train.batch_size"
                    raise UserError(str(error).replace("train.batch_size", key)) from error
            timed_program(Programs(assembly.with_train(batch_size=sizes[0]), side), mode)
        self.ours = Request(
            experiment=experiment,
            trained=self.assembly.trained,
            pretrained=self.assembly.pretrained,
            taught_by=dict(self.assembly.taught_by),
            device=device,
            replicas=target.info.replicas,
            mode=mode,
            batch_sizes=sizes,
            warmup=warmup,
            steps=steps,
            shards_state=bool(target.info.sharding),
        )
        self.theirs = replace(
            self.ours,
            experiment=precise.experiment,
            device=reference.device,
            replicas=reference.target.info.replicas,
            shards_state=False,
        )
        self.threads, self.trace = dict.fromkeys(threads or [device.threads]), trace
        self.labels = target.info.label(experiment.train.precision), reference.label
        timing = f"{mode}, {steps} steps after {warmup} to warm up"
        self.plan |= {"timing": timing, "reference": reference.label}

    def run(self, run: Run) -> dict[str, float]:
        reports.describe_inputs(run, self.assembly)
        pairs = [pair for threads in self.threads for pair in self._measure_both(run, threads)]
        for pair in pairs:
            metrics = {f"benchmark/threads_{pair.threads}/{k}": x for k, x in pair.metrics.items()}
            run.metrics(metrics, step=pair.ours.batch_size)
        device, reference = self.labels
        report.tabulate(run, device, pairs)
        report.draw(run, f"{self.ours.mode.capitalize()}: {device} against {reference}", pairs)
        fastest = max(pairs, key=lambda pair: pair.metrics["examples_per_second"])
        run.metrics({f"benchmark/{name}": x for name, x in fastest.metrics.items()})
        shown = "examples_per_second", "ratio", *fastest.agreement
        return {f"benchmark/{name}": fastest.metrics[name] for name in shown}

    def _measure_both(self, run: Run, threads: int | None) -> list[Pair]:
        label = str(threads or "default")
        with run.artifact(f"trace/threads_{label}") if self.trace else nullcontext() as trace:
            ours = _in_a_fresh_process(replace(self.ours, trace=trace), threads)
        theirs = _in_a_fresh_process(self.theirs, threads)
        return [Pair(label, *both, self.assembly.task) for both in zip(ours, theirs, strict=True)]


def _in_a_fresh_process(request: Request, threads: int | None) -> list[Measurement]:
    """Measures in a new process, as JAX's thread count and the peak memory are per process."""
    request = replace(request, device=request.device.model_copy(update={"threads": threads}))
    with closing(Worker()) as worker:
        return worker.submit(measure, request).result()
