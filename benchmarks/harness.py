"""What the benchmarks share: Ropeway's command line, and figures with their spread."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, str(ROOT / "run.py")]


class Cost(NamedTuple):
    """A command's time, and the peak memory of its largest process."""

    seconds: float
    mebibytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.mebibytes:,.0f} MiB"


def ropeway(folder: Path, arguments: str, cache: Path | None = None) -> Cost:
    """Runs the command in a folder, with the user's cache unless another is given."""
    variables = os.environ | ({"ROPEWAY_CACHE": str(cache)} if cache else {})
    command, started = [*COMMAND, *shlex.split(arguments)], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This run failed: {arguments}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss / 1024)


def last_metrics(folder: Path, having: str | None = None) -> dict[str, float]:
    """Returns the metrics of the newest run in a folder, or of the newest that has this one."""
    journals = sorted(folder.glob("outputs/*/journal.jsonl"), key=lambda x: -x.stat().st_mtime)
    return next(x for x in map(_metrics, journals) if having is None or having in x)


def _metrics(journal: Path) -> dict[str, float]:
    records = map(json.loads, filter(None, journal.read_text().splitlines()))
    return {k: v for r in records if r["kind"] == "metrics" for k, v in r["values"].items()}


def spread(values: Sequence[float], style: str = ",.0f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
