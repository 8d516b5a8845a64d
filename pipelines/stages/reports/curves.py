"""A run's learning curves."""

from ropeway.pipelines.goal import Goal
from ropeway.pipelines.tracking.run import Run

_MARKED_POINTS = 50


def draw_curves(run: Run, goal: Goal, kept_step: int | None) -> None:
    """Logs a plot of the loss, and beside it the task's first metric that has been logged."""
    history = run.history()
    logged = [
        x for x in (goal.headline, *goal.directions) if history[f"train/{x}"] or history[f"val/{x}"]
    ]
    metrics = list(dict.fromkeys(["loss", *logged]))[:2]
    with run.figure("reports/curves.png", 9, 3.4) as drawing:
        drawing.set_layout_engine(None)  # a layout engine would draw everything twice
        drawing.subplots_adjust(0.07, 0.14, 0.98, 0.91, 0.17)
        panels = drawing.subplots(1, len(metrics), squeeze=False)[0]
        for axes, metric in zip(panels, metrics, strict=True):
            for split, colour in ("train", "C0"), ("val", "C1"):
                if points := history[f"{split}/{metric}"]:
                    marker = "." if len(points) <= _MARKED_POINTS else None
                    steps, values = list(points), list(points.values())
                    axes.plot(steps, values, color=colour, marker=marker, label=split)
            if kept_step is not None:
                axes.axvline(kept_step, color="grey", linestyle=":", label="kept weights")
            axes.set_xlabel("step")
            # With these places given, Matplotlib need not measure every tick to find them.
            axes.set_title(metric, y=1)
            axes.xaxis.set_label_coords(0.5, -0.11)
            axes.yaxis.set_label_coords(-0.1, 0.5)
            axes.locator_params("x", integer=True)
            axes.grid(alpha=0.3)
            if axes.lines:
                axes.legend(
                    loc="lower right" if goal.directions[metric] == "max" else "upper right"
                )
