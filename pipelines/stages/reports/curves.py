"""A run's learning curves."""

from ropeway.pipelines.reports.charts import COLOURS, Panel, Series, chart
from ropeway.pipelines.tracking.goal import Goal
from ropeway.pipelines.tracking.run import Run


def draw_curves(run: Run, goal: Goal, kept_step: int | None) -> None:
    """Logs a plot of the loss, and beside it the task's first metric that has been logged."""
    history = run.history()
    logged = [
        x for x in (goal.headline, *goal.directions) if history[f"train/{x}"] or history[f"val/{x}"]
    ]

    def panel(metric: str) -> Panel:
        series = [
            Series([*points], [*points.values()], colour, split)
            for split, colour in zip(("train", "val"), COLOURS, strict=False)
            if (points := history[f"{split}/{metric}"])
        ]
        mark = None if kept_step is None else (kept_step, "kept weights")
        return Panel("step", metric, series, mark)

    metrics = list(dict.fromkeys(["loss", *logged]))[:2]
    chart(run, "reports/curves.png", "Learning curves", list(map(panel, metrics)))
