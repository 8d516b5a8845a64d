"""The benchmark's table and picture."""

from collections.abc import Sequence

from ropeway.pipelines.reports import terminal
from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.stages.benchmark.measure import Measurement, Pair
from ropeway.pipelines.tracking.run import Run

_FIGURES = {
    "examples_per_second": "Examples/s",
    "latency_median_ms": "Median ms",
    "latency_p95_ms": "p95 ms",
    "latency_iqr_ms": "IQR ms",
    "compile_seconds": "Compile s",
    "peak_memory_mib": "Peak MiB",
}
_COLUMNS = ("Device", "Threads", "Batch", *_FIGURES.values(), "Ratio", "Same labels")
_PANELS = {"examples_per_second": "examples a second", "latency_median_ms": "median latency, ms"}
_SIDES = (("", "device", "o-"), ("reference/", "reference", "x--"))


def tabulate(run: Run, device: str, pairs: Sequence[Pair]) -> None:
    """Shows and logs a row for each case on each side."""
    rows = []
    for pair in pairs:
        agree = pair.agreement.get("labels_agree")
        versus = f"{pair.metrics['ratio']:.2f}", "" if agree is None else f"{agree:.1%}"
        rows.append((device, pair.threads, *_cells(pair.ours), *versus))
        rows.append(("reference", pair.threads, *_cells(pair.theirs), "", ""))
    terminal.say()
    terminal.show_table(_COLUMNS, rows)
    run.text("reports/benchmark.csv", as_csv(_COLUMNS, rows))


def _cells(side: Measurement) -> list[str]:
    figures = (side.figures[name] for name in _FIGURES)
    return [str(side.batch_size), *(f"{x:.0f}" if x >= 100 else f"{x:.2f}" for x in figures)]


def draw(run: Run, title: str, pairs: Sequence[Pair]) -> None:
    """Logs a picture of speed and latency by batch size."""
    sizes = sorted({pair.ours.batch_size for pair in pairs})
    with run.figure("reports/benchmark.png", 10, 3.8) as drawing:
        drawing.suptitle(title)
        for axes, (name, heading) in zip(drawing.subplots(1, 2), _PANELS.items(), strict=True):
            for index, threads in enumerate(dict.fromkeys(pair.threads for pair in pairs)):
                for prefix, side, style in _SIDES:
                    values = [x.metrics[prefix + name] for x in pairs if x.threads == threads]
                    label = f"{side}, threads: {threads}"
                    axes.semilogx(sizes, values, f"C{index % 10}{style}", label=label)
            axes.set_xticks(sizes, map(str, sizes))
            axes.minorticks_off()
            axes.set(xlabel="batch size", title=heading, ylim=(0, None))
            axes.grid(alpha=0.3)
        axes.legend()
