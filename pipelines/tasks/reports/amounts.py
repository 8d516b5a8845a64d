"""Reports for regression: scores by label, predicted against true values, and residuals."""

from collections.abc import Callable, Sequence

import numpy as np

from ropeway.pipelines.data.fields.values import evenly_spaced
from ropeway.pipelines.data.splits import Dataset, Split
from ropeway.pipelines.reports.formats import as_csv
from ropeway.pipelines.tasks.reports import mistakes
from ropeway.pipelines.tasks.task import Artifacts, Predictions

_DRAWN_EXAMPLES, _DRAWN_LABELS = 2000, 6


def report(
    run: Artifacts,
    name: str,
    split: Split,
    predict: Callable[[Split], Predictions],
    names: Sequence[str],
    rmse: np.ndarray,
    r2: np.ndarray,
) -> None:
    """Logs each label's scores, the worst rows, and a row of plots for each of the first labels."""
    rows = zip(names, rmse.tolist(), r2.round(6).tolist(), strict=True)
    run.text("reports/labels.csv", as_csv(("label", "rmse", "r2"), rows))
    shown = split.select(evenly_spaced(np.arange(len(split)), _DRAWN_EXAMPLES))
    truths, guesses = shown.labels.reshape(len(shown), -1).T, predict(shown)["predictions"].T
    errors = np.square((truths - guesses) / np.where(rmse, rmse, 1)[:, None]).sum(axis=0)
    columns = {
        heading: lambda position, x=values: " ".join(f"{y:.6g}" for y in x[:, position])
        for heading, values in (("true", truths), ("said", guesses))
    }
    worst, _ = mistakes.worst_of(errors, errors > 0)
    mistakes.report(run, shown, worst, f"The largest errors in {len(shown):,} examples", columns)
    count = min(len(names), _DRAWN_LABELS)
    with run.figure("reports/predictions.png", 11, 0.4 + 3.3 * count) as drawing:
        some = f"{len(shown):,} of the {len(split):,}" if len(shown) < len(split) else "The"
        drawing.suptitle(f"{some} {name} examples")
        for index, (fit, residuals, spread) in enumerate(drawing.subplots(count, 3, squeeze=False)):
            true, predicted = truths[index], guesses[index]
            fit.scatter(true, predicted, s=10, alpha=0.6, linewidths=0)
            fit.axline((true.mean(), true.mean()), slope=1, color="grey", linestyle=":")
            title = f"{names[index][:30]}: RMSE {rmse[index]:.4g}, R² {r2[index]:.3f}"
            fit.set(xlabel="true", ylabel="predicted", title=title)
            residuals.scatter(predicted, true - predicted, s=10, alpha=0.6, linewidths=0)
            residuals.axhline(0, color="grey", linestyle=":")
            residuals.set(xlabel="predicted", ylabel="true - predicted", title="Residuals")
            spread.hist(true - predicted, bins=25)
            spread.set(xlabel="true - predicted", ylabel="examples")


def draw_histograms(run: Artifacts, data: Dataset, names: Sequence[str]) -> None:
    """Logs a histogram of each of the first labels, stacked by split."""
    splits = {name: x.labels.reshape(len(x), -1) for name, x in data.splits.items() if x}
    count = min(len(names), _DRAWN_LABELS)
    with run.figure("reports/labels.png", 7, 0.4 + 2.2 * count) as drawing:
        for index, (axes,) in enumerate(drawing.subplots(count, 1, squeeze=False)):
            axes.hist([x[:, index] for x in splits.values()], 30, stacked=True, label=list(splits))
            axes.set(xlabel=names[index][:60], ylabel="examples")
        axes.legend()
