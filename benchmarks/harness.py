"""What the benchmarks share: Ropeway's command line, and figures with their spread."""

import json
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, str(ROOT / "run.py")]


def ropeway(folder: Path, arguments: str) -> float:
    """Runs the command in a folder, and returns the seconds that it took."""
    started = time.perf_counter()
    subprocess.run(
        [*COMMAND, *shlex.split(arguments)], cwd=folder, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - started


def last_metrics(folder: Path, having: str | None = None) -> dict[str, float]:
    """Returns the metrics of the newest run in a folder, or of the newest that has this one."""
    journals = sorted(folder.glob("outputs/*/journal.jsonl"), key=lambda x: -x.stat().st_mtime)
    return next(x for x in map(_metrics, journals) if having is None or having in x)


def _metrics(journal: Path) -> dict[str, float]:
    records = map(json.loads, filter(None, journal.read_text().splitlines()))
    return {k: v for r in records if r["kind"] == "metrics" for k, v in r["values"].items()}


def spread(values: Sequence[float], style: str = ",.0f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
