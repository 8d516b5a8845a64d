"""What the benchmarks share: Ropeway's command line, and figures with their spread."""

import contextlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, str(ROOT / "run.py")]


class Measured(NamedTuple):
    """A command's time, the peak memory of all its processes together, and what it printed."""

    seconds: float
    mebibytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.mebibytes:,.0f} MiB"


def measure(
    command: Sequence[str], folder: Path, variables: Mapping[str, str], exit_code: int = 0
) -> Measured:
    """Runs a command in a folder, and stops the benchmark if it ends with another code."""
    environment = {**os.environ, **variables}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    peak, started = 0, time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, env=environment, **streams)
    with futures.ThreadPoolExecutor(1) as pool:
        ending = pool.submit(process.communicate)
        while futures.wait([ending], timeout=0.2).not_done:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(process.pid)
                family = [parent, *parent.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
    seconds, (output, _) = time.perf_counter() - started, ending.result()
    if process.returncode != exit_code:
        raise SystemExit(f"{output}\nThis ended with {process.returncode}: {shlex.join(command)}")
    return Measured(seconds, peak / 2**20, output)


def ropeway(folder: Path, arguments: str, cache: Path | None = None) -> Measured:
    """Runs Ropeway in a folder, with the user's cache unless another is given."""
    variables = {"ROPEWAY_CACHE": str(cache)} if cache else {}
    return measure([*COMMAND, *shlex.split(arguments)], folder, variables)


def journals(folder: Path) -> list[Path]:
    """Returns the journals of the runs in a folder, the newest first."""
    return sorted(folder.glob("outputs/*/journal.jsonl"), key=lambda x: -x.stat().st_mtime)


def metric_records(journal: Path) -> list[dict[str, Any]]:
    records = map(json.loads, filter(None, journal.read_text().splitlines()))
    return [record for record in records if record["kind"] == "metrics"]


def last_metrics(folder: Path, having: str | None = None) -> dict[str, float]:
    """Returns the metrics of the newest run in a folder, or of the newest that has this one."""
    runs = (
        {name: x for record in metric_records(journal) for name, x in record["values"].items()}
        for journal in journals(folder)
    )
    return next(x for x in runs if having is None or having in x)


def spread(values: Sequence[float], style: str = ",.0f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
