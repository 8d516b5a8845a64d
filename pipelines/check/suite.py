"""Runs the check's tests in processes of their own, so that no crash hides another's result."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_args

from ropeway.conf.composer import Composer
from ropeway.conf.job import Job
from ropeway.conf.schema import DeviceConfig
from ropeway.devices.memory import bytes_text, usable_memory
from ropeway.devices.target import TargetInfo
from ropeway.pipelines.check import trials
from ropeway.pipelines.check.cases import Case, write_files
from ropeway.pipelines.check.report import Section
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_markdown
from ropeway.pipelines.system.processes import Worker, usable_cores
from ropeway.ranges import Precision

Result = TypeVar("Result")

# This model has convolutions, pooling and batch norm, and so collectives in both passes.
_BASIC = "dataset=synthetic", "model=resnet_block", "model.channels=16", "pipeline.steps=2"
_ROWS = 16  # of its batch, for each replica
_MOST_AT_ONCE, _HOST_BYTES, _CARD_BYTES = 12, 3 * 2**30, 5 * 2**30  # the last two for each process
# Trying out a GPU's kernels would take longer than the comparisons, and XLA checks those itself.
_UNTUNED = "--xla_gpu_autotune_level=0"
_TIMING_COLUMNS = "Model", "Batch", "Examples/s", "Of peak", "Compile s", "Estimate", "Real peak"


@dataclass(frozen=True)
class Failure:
    """A test that raised an error or crashed."""

    why: str


@dataclass
class Suite:
    """The tests of one device. Each adds its findings to the section, and shows them."""

    composer: Composer
    device: DeviceConfig
    info: TargetInfo  # with all the device's replicas
    section: Section
    folder: Path
    show: Callable[[str, str], None]
    _workers: list[Worker] = field(default_factory=list)
    _is_stopped: bool = False

    @property
    def can_use_workers(self) -> bool:
        """Whether other processes may open the device, as for a benchmark. A TPU forbids it."""
        return "benchmark" in self.info.capabilities

    def check_replicas(self) -> None:
        """Compares single operators and a small network with the reference, on all replicas."""
        count = self.info.replicas
        overrides = (
            "pipeline=parity",
            "pipeline.operators=short",
            f"train.batch_size={_ROWS * count}",
        )
        (found,) = self._parity([self.composer.job([*_BASIC, *overrides])], count)
        if isinstance(found, trials.Agreement):
            self.section.tables += found.tables
        if isinstance(found, Failure) or found.why:
            self._fail("parity", found.why)
            return
        among = f", among them an all-reduce over {count} replicas" * (count > 1)
        cases, label = found.worst["operators/cases"], self.info.label("fp32")
        self._note("operators", f"all {cases:g} cases pass on {label}{among}")
        self._note("parity", f"holds for a residual block; {_errors(found)}")

    def check_models(self, cases: Mapping[str, Case]) -> None:
        """Compares each model with the reference in each precision, and resumes it."""
        files = write_files(self.folder / "small", large=False)
        precisions = [x for x in get_args(Precision) if x in self.info.capabilities]
        parity = ["pipeline=parity", "pipeline.steps=2", "pipeline.operators=none"]
        parity.append("pipeline.fade_kinks=true")  # or one flipped ReLU could fail a sound card

        def jobs_of(case: Case) -> tuple[list[Job], Job]:
            own = case.overrides(files)
            return (
                [self.composer.job([*own, *parity, f"train.precision={x}"]) for x in precisions],
                self.composer.job([*own, "train.steps=6", f"train.precision={self._precision}"]),
            )

        def row(name: str, compared: list[Job], resumed: Job) -> list[str]:
            found = zip(precisions, self._parity(compared, 1), strict=True)
            cells = [self._parity_cell(f"{name} in {x}", outcome) for x, outcome in found]
            return [name, *cells, self._resume_cell(name, resumed)]

        terminal.say(
            "\nThe largest relative error in an output and in a gradient, against the CPU:"
        )
        columns = "Model", *precisions, f"Resume in {self._precision}"
        self._tabulate(columns, row, [(k, *jobs_of(x)) for k, x in cases.items()], self._at_once)

    def time_models(self, cases: Mapping[str, Case]) -> None:
        """Times each model on one replica."""
        is_card, turns = bool(self.info.available), self.folder / "turns"
        files = write_files(self.folder / "timed", large=is_card)
        peak = self._call(trials.peak_rate, self._precision)
        if isinstance(peak, Failure):
            self._fail("peak rate", peak.why)
        else:
            rate = f"{peak / 1e12:,.2f} TFLOP/s in {self._precision}, by large matrix products"
            self._note("peak rate", rate)

        def row(name: str, job: Job) -> list[str]:
            if isinstance(found := self._call(trials.timing, job, turns), Failure):
                return [name, self._fail(f"timing {name}", found.why), *[""] * 5]
            share = "" if isinstance(peak, Failure) else f"{found.operations_per_second / peak:.1%}"
            figures = f"{found.examples_per_second:,.0f}", share, f"{found.compile_seconds:.1f}"
            memory = map(bytes_text, (found.estimated_bytes, found.peak_bytes))
            return [name, str(found.batch_size), *figures, *memory]

        own = "train.steps=400", f"train.precision={self._precision}"
        jobs = [
            (name, self.composer.job([*case.overrides(files, large=is_card), *own]))
            for name, case in cases.items()
        ]
        terminal.say(f"\nTraining in {self._precision} on one device:")
        self._tabulate(_TIMING_COLUMNS, row, jobs, self._at_once)

    @property
    def _precision(self) -> Precision:
        """The precision in which one would train here."""
        wanted: tuple[Precision, ...] = ("bf16", "fp16") if self.info.available else ()
        return next((x for x in wanted if x in self.info.capabilities), "fp32")

    @property
    def _at_once(self) -> int:
        """How many processes may have the device open. A vendor's runtime takes a whole card."""
        if self.info.available and "jit" not in self.info.capabilities:
            return 1
        on_the_card = (self.info.memory or _MOST_AT_ONCE * _CARD_BYTES) // _CARD_BYTES
        return max(
            1, min(usable_cores(), usable_memory() // _HOST_BYTES, on_the_card, _MOST_AT_ONCE)
        )

    def _parity(self, jobs: list[Job], replicas: int) -> Sequence[trials.Agreement | Failure]:
        found = self._call(trials.parity, replicas, jobs, flags=_UNTUNED)
        if not isinstance(found, Failure):
            return found
        return [found] if len(jobs) == 1 else [self._parity([x], replicas)[0] for x in jobs]

    def _parity_cell(self, key: str, found: trials.Agreement | Failure) -> str:
        if isinstance(found, Failure) or found.why:
            return self._fail(key, found.why)
        return f"{found.worst['parity/output']:.0e}, {found.worst['parity/gradient']:.0e}"

    def _resume_cell(self, name: str, job: Job) -> str:
        hashes = set()
        for _ in range(2):
            found = self._call(trials.final_weights, job, self.folder / f"{name}.zip")
            if isinstance(found, Failure):
                return self._fail(f"resuming {name}", found.why)
            hashes.add(found)
        if len(hashes) > 1:
            return self._fail(f"resuming {name}", "It ends with other weights than without a stop.")
        return "same bits"

    def _call(
        self, trial: Callable[..., Result], *arguments: Any, flags: str = ""
    ) -> Result | Failure:
        if self._is_stopped:
            raise KeyboardInterrupt
        variables = {"XLA_FLAGS": f"{flags} {os.environ.get('XLA_FLAGS', '')}".strip()}
        try:
            if not self.can_use_workers:
                return trial(self.device, *arguments)
            with closing(Worker(variables, warm=True)) as worker:
                self._workers.append(worker)
                return worker.submit(trial, self.device, *arguments).result()
        except BrokenExecutor:
            return Failure(f"Its process crashed, or hung for {trials.DEADLINE_MINUTES} minutes.")
        except Exception as error:  # whatever a new driver raises belongs in the report
            return Failure(" ".join(str(error).split())[:600] or type(error).__name__)

    def _tabulate(
        self, columns: Sequence[str], row: Callable[..., list[str]], tests: list[Any], at_once: int
    ) -> None:
        """Makes a table's row from each test's arguments, and prints it as soon as it can."""
        rows = [list(columns)]
        with ThreadPoolExecutor(at_once) as pool:
            try:
                terminal.say(_aligned(columns))
                for cells in pool.map(row, *zip(*tests, strict=True)):
                    terminal.say(_aligned(cells))
                    rows.append(cells)
            except KeyboardInterrupt:
                self._is_stopped = True
                for worker in self._workers:
                    worker.interrupt()
                raise
            finally:
                self.section.tables.append(as_markdown(rows[0], rows[1:]))
        terminal.say()

    def _note(self, key: str, line: str, *, passes: bool = True) -> None:
        self.section.lines[key] = line
        self.section.passes &= passes
        self.show(key, line)

    def _fail(self, key: str, why: str) -> str:
        """Records a failure, and returns what a table says in its place."""
        self._note(key, f"FAILS: {why}", passes=False)
        return "FAILS"


def _errors(found: trials.Agreement) -> str:
    output, gradient = (found.worst[f"parity/{kind}"] for kind in ("output", "gradient"))
    return f"largest relative error {output:.1e} in an output, and {gradient:.1e} in a gradient"


def _aligned(cells: Sequence[str]) -> str:
    return "".join(f"{cell:<14}" for cell in cells).rstrip()
