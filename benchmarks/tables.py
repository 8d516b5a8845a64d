"""A table of a million rows: the time and memory until it is ready to train, beside pandas.

Each reader runs in a new process, and its imports are not counted.
"""

import argparse
import importlib
import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import spread

from ropeway.conf.composer import Composer
from ropeway.devices.runtime import cpu_name
from ropeway.pipelines.data.loading import load_dataset


def tables(rows: int) -> dict[str, pd.DataFrame]:
    random = np.random.default_rng(0)
    numbers = pd.DataFrame(random.normal(size=(rows, 20)).round(4)).add_prefix("x")
    mixed = numbers.iloc[:, :8].assign(
        id=np.arange(rows),
        age=pd.Series(random.integers(18, 90, rows), dtype="Int64").mask(random.random(rows) < 0.1),
        plan=random.choice(["basic", "plus", "premium", ""], rows),
        job=random.choice([f"job {number}" for number in range(15)], rows),
        town=random.choice([f"town {number}" for number in range(2000)], rows),
        joined=np.datetime64("2020-01-01") + random.integers(0, 2000, rows),
        newsletter=random.random(rows) < 0.5,
    )
    label = random.choice(["yes", "no"], rows)
    return {"numbers": numbers.assign(label=label), "mixed": mixed.assign(label=label)}


def mebibytes(field: str) -> float:
    (amount,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(amount) / 1024


def measure(reader: str, file: Path) -> tuple[float, float]:
    """Returns the seconds, and the MiB by which the process grew."""
    config = Composer().job(["dataset=table", f"dataset.path={file}"]).config.dataset
    importlib.import_module(config.target.rpartition(".")[0])
    before, started = mebibytes("VmRSS"), time.perf_counter()
    if reader == "pandas":
        pd.read_csv(file)
    else:
        data = load_dataset(config)
        data.train.take(np.arange(32))
        assert data.part_hashes  # as every run records them
    return time.perf_counter() - started, mebibytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(f"On {cpu_name()}: the median, with the least and the most")
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, processes.Pool(1, maxtasksperchild=1) as pool:
        for rows in options.rows:
            for name, table in tables(rows).items():
                table.to_csv(file := Path(folder, "table.csv"), index=False)
                print(f"{rows:,} rows, {name}: {file.stat().st_size / 2**20:.0f} MiB of CSV")
                found: dict[str, list[tuple[float, ...]]] = {"pandas": [], "Ropeway": []}
                for reader in [*found] * options.repeats:
                    found[reader].append(pool.apply(measure, (reader, file)))
                for reader, pairs in found.items():
                    seconds, memory = zip(*pairs, strict=True)
                    print(f"  {reader}: {spread(seconds, '.2f')} s, {spread(memory)} MiB")
                theirs, ours = (statistics.median(x[0] for x in pairs) for pairs in found.values())
                print(f"  Ropeway takes {ours / theirs:.2f} times as long")


if __name__ == "__main__":
    main()
