from ropeway.pipelines.tracking.run import Run

_MARKED_POINTS = 50


def draw_curves(run: Run, kept_step: int | None) -> None:
    history = run.history()
    with run.figure("reports/curves.png", 9, 3.4) as drawing:
        drawing.set_layout_engine(None)  # which would draw everything twice
        drawing.subplots_adjust(0.07, 0.14, 0.98, 0.91, 0.17)
        for axes, metric in zip(drawing.subplots(1, 2), ("loss", "accuracy"), strict=True):
            for split in "train", "val":
                if points := history[f"{split}/{metric}"]:
                    marker = "." if len(points) <= _MARKED_POINTS else None
                    axes.plot(list(points), list(points.values()), marker=marker, label=split)
            if kept_step is not None:
                axes.axvline(kept_step, color="grey", linestyle=":", label="kept weights")
            axes.set(xlabel="step", title=metric)
            axes.locator_params("x", integer=True)
            axes.grid(alpha=0.3)
            axes.legend(loc="upper right" if metric == "loss" else "lower right")
