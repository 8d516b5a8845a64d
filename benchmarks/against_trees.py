"""The shortest command on public tables, beside scikit-learn's boosted trees on the same splits.

python benchmarks/against_trees.py FOLDER [TABLE ...]

The folder holds the files that `TABLES` names. The trees get each file as pandas reads it, and are
fitted on the training and the validation rows.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import last_metrics, ropeway
from sklearn import ensemble, metrics

from ropeway.conf.composer import Composer
from ropeway.devices.runtime import cpu_name
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.system.processes import usable_cores


class Table(NamedTuple):
    file: str
    task: str = "classification"
    splits: int = 3  # over which the scores are averaged
    label: str | None = None  # by default the last column, of a file without a header


TABLES = {
    "adult": Table("adult-train.csv.gz", splits=1),
    "housing": Table("housing.csv", "regression", 1, "median_house_value"),
    "phoneme": Table("phoneme.csv"),
    "abalone": Table("abalone.csv", "regression"),
    "german": Table("german.csv"),
    # No default was chosen with the help of these.
    "mammography": Table("mammography.csv"),
    "pima": Table("pima-indians-diabetes.csv"),
    "wine": Table("winequality-white.csv", "regression"),
    "ionosphere": Table("ionosphere.csv"),
    "sonar": Table("sonar.csv"),
}


def trees(file: Path, table: Table, overrides: str) -> tuple[float, float]:
    """Returns their test score, and the seconds that reading and fitting took."""
    kind = "numbers" if table.task == "regression" else "classes"
    data = load_dataset(Composer().job(overrides.split()).config.dataset, label_kind=kind)
    started = time.perf_counter()
    frame = pd.read_csv(file, header=0 if table.label else None)
    labels = frame.pop(table.label or frame.columns[-1])
    frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
    known, test = np.r_[data.train.rows, data.val.rows], data.test.rows
    options = {"categorical_features": "from_dtype", "random_state": 0}
    given = frame.iloc[known], labels.iloc[known]
    if table.task == "regression":
        model, scorer = ensemble.HistGradientBoostingRegressor(**options).fit(*given), "r2"
    else:
        model, scorer = ensemble.HistGradientBoostingClassifier(**options).fit(*given), "roc_auc"
    score = metrics.get_scorer(scorer)(model, frame.iloc[test], labels.iloc[test])
    return score, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)}; the default is all")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {usable_cores()} cores. The scores are ROC-AUC, or R² for amounts.")
    print(f"{'':<12}{'ropeway':>9}{'trees':>9}{'linear':>9}{'seconds':>9}{'× trees':>9}")
    for name in arguments.tables or TABLES:
        table, rows = TABLES[name], []
        file = (arguments.folder / table.file).resolve()
        metric = "test/r2" if table.task == "regression" else "test/roc_auc"
        for seed in range(table.splits):
            overrides = f"dataset=table dataset.path={file} dataset.split_seed={seed}"
            overrides += f" dataset.label_column={table.label or -1} task={table.task}"
            with tempfile.TemporaryDirectory() as folder:
                seconds = ropeway(Path(folder), overrides).seconds
                ours = last_metrics(Path(folder))
            score, theirs = trees(file, table, overrides)
            linear = ours[f"baseline/linear/{metric}"]
            rows.append((ours[metric], score, linear, seconds, seconds / theirs))
        *scores, seconds, ratio = map(statistics.fmean, zip(*rows, strict=True))
        cells = "".join(f"{x:>9.3f}" for x in scores)
        print(f"{name:<12}{cells}{seconds:>9.0f}{ratio:>9.0f}", flush=True)


if __name__ == "__main__":
    main()
