"""Parity's tables and picture."""

from collections.abc import Sequence

import numpy as np

from ropeway.devices.operators import Finding
from ropeway.pipelines.reports.formats import plain_log_ticks
from ropeway.pipelines.stages.parity.compare import Difference
from ropeway.pipelines.tracking.run import Run

MODEL_COLUMNS = ("Quantity", "Of", "Relative error", "Tolerance", "Verdict")
OPERATOR_COLUMNS = ("Operator", "Case", "Relative error", "Verdict")
_LABELLED_ROWS = 60
_SHOWN_ROWS = 40
_PLOTTED = (1e-9, 1e2)  # a logarithmic axis has no place for 0 and infinity


def model_rows(differences: Sequence[Difference]) -> list[Sequence[str]]:
    """Returns a table's row for each compared quantity."""
    return [
        (d.kind, d.name, f"{d.error:.1e}", f"{d.tolerance:.1e}", "ok" if d.passes else "MISMATCH")
        for d in differences
    ]


def telling(differences: Sequence[Difference]) -> list[Difference]:
    """Returns the differences to show on screen.

    For a large model, they are only the first mismatch and the largest error of each kind.
    """
    if len(differences) <= _SHOWN_ROWS:
        return list(differences)
    chosen = []
    for kind in {d.kind for d in differences}:
        own = [d for d in differences if d.kind == kind]
        chosen += [*[d for d in own if not d.passes][:1], max(own, key=lambda d: d.error)]
    return [d for d in differences if d in chosen]


def operator_rows(findings: Sequence[Finding], tolerance: float) -> list[Sequence[str]]:
    """Returns a table's row for each case of the operator suite."""
    return [
        (f.operator, f.variant, "", f"FAILED: {f.failure}")
        if f.error is None
        else (f.operator, f.variant, f"{f.error:.1e}", "ok" if f.passes(tolerance) else "MISMATCH")
        for f in findings
    ]


def worst_cases(findings: Sequence[Finding], tolerance: float) -> list[Finding]:
    """Returns the findings to show on screen: each operator's failures, or else its worst case."""
    shown = []
    for operator in dict.fromkeys(f.operator for f in findings):
        cases = [f for f in findings if f.operator == operator]
        failing = [f for f in cases if not f.passes(tolerance)]
        shown += failing or [max(cases, key=lambda f: f.error or 0)]
    return shown


def draw(run: Run, title: str, differences: Sequence[Difference], drifts: Sequence[float]) -> None:
    """Logs a picture of each quantity's error, and of the drift."""
    shown = [d for d in differences if d.kind != "labels"]
    rows = np.arange(len(shown))
    height = 2 + 0.16 * min(len(shown), _LABELLED_ROWS)
    with run.figure("reports/parity.png", 10, height) as drawing:
        drawing.suptitle(title)
        errors, growth = drawing.subplots(1, 2, width_ratios=(2, 1))
        colours = ["tab:blue" if d.passes else "tab:red" for d in shown]
        errors.scatter(np.clip([d.error for d in shown], *_PLOTTED), rows, c=colours, s=18)
        errors.step([d.tolerance for d in shown], rows, "k:", where="post", label="tolerance")
        stride = -(-len(shown) // _LABELLED_ROWS)
        errors.set_yticks(rows[::stride], [f"{d.name} {d.kind}" for d in shown[::stride]], size=8)
        errors.set(
            xscale="log",
            xlabel=f"relative error (0 is drawn at {_PLOTTED[0]:g})",
            ylim=(len(shown), -1),
        )
        errors.legend()
        growth.semilogy(range(1, len(drifts) + 1), np.clip(drifts, *_PLOTTED), marker=".")
        growth.set(xlabel="step", title="Drift: largest weight difference")
        growth.locator_params("x", integer=True)
        for axis in errors.xaxis, growth.yaxis:
            plain_log_ticks(axis)
        for axes in errors, growth:
            axes.grid(alpha=0.3)
