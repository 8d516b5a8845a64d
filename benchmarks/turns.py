"""Runs Ropeway and its peers in turns, and prints their figures side by side."""

import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import COMMAND, ROOT, last_metrics, measure, spread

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

    def run(
        self, command: Sequence[str], place: str, cache: str = "warm", exit_code: int = 0
    ) -> Figures:
        """Returns a command's seconds and memory, and the figures that it prints."""
        (cwd := self.folder / place).mkdir(exist_ok=True)
        variables = QUIET | {"ROPEWAY_CACHE": str(self.folder / cache)}
        seconds, mebibytes, output = measure(command, cwd, variables, exit_code)
        printed = re.findall(r"(?m)^(accuracy|speed) ([\d.]+)$", output)
        return {"seconds": seconds, "MiB": mebibytes} | {k: float(x) for k, x in printed}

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
            for name, entrant in entrants.items():
                results[name].append(entrant())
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
