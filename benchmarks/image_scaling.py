"""One epoch on 10,000 to 100,000 JPEG files: the time, and the largest process's peak memory."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import COMMAND
from PIL import Image

from ropeway.devices.runtime import cpu_name

RUN = (
    "dataset=image_folder dataset.path=data dataset.image_size=64 model=mlp model.hidden=[32] "
    "train.epochs=1"
)


def add_files(folder: Path, numbers: range) -> None:
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 200, (9, 12, 3), np.uint8) + 5 * (
            number % 10
        )
        (own := folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((96, 72)).save(own / f"{number}.jpg")


def measure(folder: Path, cache: Path) -> tuple[float, float]:
    started = time.perf_counter()
    variables = os.environ | {"ROPEWAY_CACHE": str(cache)}
    process = subprocess.Popen(
        [*COMMAND, *RUN.split()], cwd=folder, env=variables, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The run failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    print(f"On {cpu_name()}: seconds, and peak MiB")
    with tempfile.TemporaryDirectory() as name:
        folder, made = Path(name), 0
        for count in 10_000, 40_000, 100_000:
            add_files(folder / "data", range(made, made := count))
            cold, warm = (measure(folder, folder / f"cache{count}") for _ in range(2))
            print(
                f"{count:>7,} files: first run {cold[0]:.0f} s, {cold[1]:.0f} MiB; "
                f"again {warm[0]:.0f} s, {warm[1]:.0f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
