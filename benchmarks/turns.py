"""Runs Ropeway and its peers in turns, and prints their figures side by side."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness import COMMAND, ROOT, last_metrics, spread

from ropeway.interpreter import environment
from ropeway.pipelines.tracking.client import QUIET

HERE = Path(__file__).resolve().parent
PEERS_PYTHON = str(ROOT / ".venv-peers/bin/python")
# With torchvision, which Lightning would import, and be slowed by.
VISION_PYTHON = str(ROOT / ".venv-oracles/bin/python")
# What Ropeway asks of glibc's allocator while it trains.
KEPT_PAGES = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
}
Figures = dict[str, float]


@dataclass
class Bench:
    folder: Path
    rounds: int
    instructions: Path | None = None
    texts: Path | None = None

    def run(self, command: Sequence[str], place: str, cache: str = "warm") -> Figures:
        """Its seconds, its processes' peak memory together, and the figures that it prints."""
        (cwd := self.folder / place).mkdir(exist_ok=True)
        variables = os.environ | QUIET | {"ROPEWAY_CACHE": str(self.folder / cache)}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        peak, started = 0, time.perf_counter()
        with tempfile.TemporaryFile("w+") as output:
            process = psutil.Popen(command, cwd=cwd, env=variables, stdout=output, stderr=output)
            while True:
                with contextlib.suppress(psutil.TimeoutExpired):
                    code = process.wait(0.2)
                    break
                with contextlib.suppress(psutil.NoSuchProcess):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in family))
            seconds = time.perf_counter() - started
            output.seek(0)
            text = output.read()
        if code not in (0, 2 * (place == "mistake")):
            raise subprocess.CalledProcessError(code, command, text) from RuntimeError(text)
        printed = re.findall(r"(?m)^(accuracy|speed) ([\d.]+)$", text)
        return {"seconds": seconds, "MiB": peak / 2**20} | {k: float(x) for k, x in printed}

    def ours(
        self, arguments: str, place: str = "ropeway", *, cold: bool = False, unit: str = "examples"
    ) -> Figures:
        if cold:
            shutil.rmtree(self.folder / "cold", ignore_errors=True)
        figures = self.run([*COMMAND, *arguments.split()], place, "cold" if cold else "warm")
        metrics = last_metrics(self.folder / place)
        names = {"speed": f"perf/{unit}_per_second", "accuracy": "test/accuracy"}
        return figures | {k: metrics[name] for k, name in names.items() if name in metrics}

    def peer(
        self, script: str, arguments: str = "", python: str = PEERS_PYTHON, *, tuned: bool = False
    ) -> Figures:
        with environment(KEPT_PAGES if tuned else {}):
            return self.run([python, str(HERE / "peers" / script), *arguments.split()], script)

    def compare(self, title: str, keys: Sequence[str], **entrants: Callable[[], Figures]) -> None:
        """Each is given as a multiple of the first one's figure in the same round."""
        results: dict[str, list[Figures]] = {name: [] for name in entrants}
        for _ in range(self.rounds):
            for name, measure in entrants.items():
                results[name].append(measure())
        first = next(iter(results.values()))
        print(f"\n{title}")
        for name, own in results.items():
            cells = []
            for key in keys:
                ratios = [a[key] / b[key] for a, b in zip(own, first, strict=True)]
                ratios = [1 / x for x in ratios] if key == "speed" else ratios
                style = ".2f" if key == "seconds" or own[0][key] < 10 else ",.0f"
                cells.append(f"{key} {spread([x[key] for x in own], style)}")
                cells += [f"ratio {spread(ratios, '.2f')}"] * (own is not first)
            accuracy = [f"accuracy {own[-1]['accuracy']:.3f}"] if "accuracy" in own[-1] else []
            print(f"  {name:<16}", "; ".join(cells + accuracy), flush=True)
