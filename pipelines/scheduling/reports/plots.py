"""The pictures on a sweep's parent run."""

from collections.abc import Sequence

from ropeway.pipelines.reports.charts import COLOURS, Panel, Series, chart
from ropeway.pipelines.scheduling.graph import Trial
from ropeway.pipelines.tracking.run import Run

_CURVES, _PANELS, _LABEL_LENGTH = 100, 6, 55


def draw(parent: Run, ranked: Sequence[Trial], monitor: str) -> None:
    """Logs plots of the trials' validation curves, and of their scores by swept setting."""
    scored = [trial for trial in ranked if trial.scored.last(f"best/val/{monitor}") is not None]
    curves = []
    for rank, trial in enumerate(scored[:_CURVES]):
        history = trial.scored.history
        points = history[f"val/{monitor}"] or history[f"best/val/{monitor}"]
        steps, scores = zip(*sorted(points.items()), strict=True)
        if rank < len(COLOURS):
            curves.append(Series(steps, scores, COLOURS[rank], trial.label[:_LABEL_LENGTH]))
        else:
            curves.insert(0, Series(steps, scores, "lightgrey"))
    panel = Panel("step", f"val/{monitor}", curves)
    chart(parent, "reports/curves.png", "The trials, with the best named", [panel])

    def by_setting(index: int, key: str) -> Panel:
        values = _numbers_if_possible([trial.point[index].partition("=")[2] for trial in scored])
        dots = [
            Series(
                values[n : n + 1],
                [trial.scored.last(f"best/val/{monitor}") or 0.0],
                *((COLOURS[0], "") if trial.has_finished else ("lightgrey", "pruned")),
                scattered=True,
            )
            for n, trial in enumerate(scored)
        ]
        return Panel(key, f"best val/{monitor}", dots)

    if keys := [line.partition("=")[0] for line in scored[0].point][:_PANELS]:
        panels = [by_setting(index, key) for index, key in enumerate(keys)]
        chart(parent, "reports/settings.png", "The scores by setting", panels)


def _numbers_if_possible(texts: list[str]) -> list[float] | list[str]:
    try:
        return [float(text) for text in texts]
    except ValueError:
        return texts
