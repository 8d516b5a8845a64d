"""The pictures on a sweep's parent run."""

from collections.abc import Sequence

from ropeway.pipelines.formats import plain_log_ticks
from ropeway.pipelines.scheduling.graph import Trial
from ropeway.pipelines.tracking.run import Run

_NAMED_CURVES, _CURVES, _PANELS, _LABEL_LENGTH = 5, 100, 6, 50
_LOG_SPAN = 20  # an axis is logarithmic if its largest value is this many times its smallest


def draw(parent: Run, ranked: Sequence[Trial], monitor: str) -> None:
    """Logs plots of the trials' validation curves, and of their scores by swept setting."""
    scored = [trial for trial in ranked if trial.scored.last(f"best/val/{monitor}") is not None]
    with parent.figure("reports/curves.png", 8, 4.5) as drawing:
        axes = drawing.subplots()
        for rank, trial in enumerate(scored[:_CURVES]):
            history = trial.scored.history
            points = history[f"val/{monitor}"] or history[f"best/val/{monitor}"]
            steps, scores = zip(*sorted(points.items()), strict=True)
            if rank < _NAMED_CURVES:
                axes.plot(
                    steps, scores, ".-", label=f" {trial.label[:_LABEL_LENGTH]}", zorder=9 - rank
                )
            else:
                axes.plot(steps, scores, ".-", color="lightgrey", zorder=1)
        axes.set(xlabel="step", ylabel=f"val/{monitor}", title="The trials, with the best named")
        axes.legend()

    keys = [line.partition("=")[0] for line in scored[0].point][:_PANELS]
    if not keys:
        return
    with parent.figure("reports/settings.png", 1 + 3.2 * len(keys), 3.6) as drawing:
        panels = drawing.subplots(1, len(keys), sharey=True, squeeze=False)[0]
        panels[0].set(ylabel=f"best val/{monitor} (grey: pruned)")
        colours = ["tab:blue" if trial.has_finished else "lightgrey" for trial in scored]
        for index, (axes, key) in enumerate(zip(panels, keys, strict=True)):
            values = _numbers_if_possible(
                [trial.point[index].partition("=")[2] for trial in scored]
            )
            axes.scatter(
                values, [trial.scored.last(f"best/val/{monitor}") for trial in scored], c=colours
            )
            numbers = [x for x in values if isinstance(x, float)]
            if numbers and min(numbers) > 0 and max(numbers) >= _LOG_SPAN * min(numbers):
                axes.set_xscale("log")
                plain_log_ticks(axes.xaxis)
            axes.set(xlabel=key)
            axes.grid(alpha=0.3)


def _numbers_if_possible(texts: list[str]) -> list[float] | list[str]:
    try:
        return [float(text) for text in texts]
    except ValueError:
        return [text[-20:] for text in texts]
