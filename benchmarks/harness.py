"""What the benchmarks share: Ropeway's command line, and figures with their spread."""

import json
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
        [*COMMAND, *arguments.split()], cwd=folder, check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - started


def last_metrics(folder: Path) -> dict[str, float]:
    journal = max(folder.glob("outputs/*/journal.jsonl"), key=lambda file: file.stat().st_mtime)
    records = map(json.loads, filter(None, journal.read_text().splitlines()))
    return {k: v for r in records if r["kind"] == "metrics" for k, v in r["values"].items()}


def spread(values: Sequence[float], style: str = ",.0f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
