"""Training on one NVIDIA card in bf16, beside PyTorch, which must be installed for that card.

python benchmarks/card.py [MODEL ...]

All entrants compile at once, which takes 60 GiB of the card, and are then timed one at a time.
On a smaller card, name one model.
"""

import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np

from ropeway.conf.composer import Composer
from ropeway.pipelines.check import trials
from ropeway.pipelines.system.processes import Worker

PEER = Path(__file__).parent / "peers/torch_card.py"
SHARED = "device=gpu train.precision=bf16 train.steps=2000"
SHARED += " dataset.val_fraction=0 dataset.test_fraction=0"
BASE = "model.layers=12 model.width=768 model.heads=12"
# Each model's batch, the side of its images, and its overrides.
MODELS = {
    "resnet20": (512, 32, "model=resnet20"),
    "resnet18": (256, 224, "model=resnet18"),
    "vit": (64, 224, f"model=vit model.patch=16 {BASE}"),
    "gpt": (8, 0, f"{BASE} model.hidden=2048 model.vocabulary=32768 dataset.context=1024"),
}
Figures = tuple[float, float]  # examples a second, and the card's peak memory in bytes


def write_data(folder: Path, name: str, side: int) -> str:
    random = np.random.default_rng(0)
    if not side:
        (file := folder / "text.txt").write_bytes(random.integers(97, 123, 2**20, "u1").tobytes())
        return f"experiment=shakespeare dataset.path={file}"
    images = random.integers(256, size=(2048, side, side, 3), dtype="u1")
    np.savez(file := folder / f"{name}.npz", x=images, y=np.arange(len(images)) % 10)
    return f"dataset=npz dataset.path={file} augment.crop={side // 8} augment.flip=true"


def ours(job: object, turns: Path) -> Figures:
    with closing(Worker()) as worker:
        timing = worker.submit(trials.timing, job.config.device, job, turns).result()
    return timing.examples_per_second, timing.peak_bytes


def theirs(*arguments: object) -> Figures:
    printed = subprocess.check_output([sys.executable, PEER, *map(str, arguments)], text=True)
    speed, peak = map(float, printed.split()[-2:])
    return speed, peak


def main() -> None:
    composer, results = Composer(), dict[str, dict[str, Future[Figures]]]()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4 * len(MODELS)) as pool:
        turns = Path(scratch, "turns")
        for name in sys.argv[1:] or MODELS:
            size, side, overrides = MODELS[name]
            data = write_data(Path(scratch), name, side)
            given = f"{data} {overrides} {SHARED} train.batch_size={size}".split()
            entrants = results[name] = {"ropeway": pool.submit(ours, composer.job(given), turns)}
            if name.startswith("resnet"):
                job = composer.job([*given, "train.data_on_device=false"])
                entrants["fed by the host"] = pool.submit(ours, job, turns)
            for mode in "eager", "compiled":
                entrants[f"pytorch {mode}"] = pool.submit(theirs, name, size, side, mode, turns)
        print("A ratio above 1 means that the first line is faster.")
        for name, entrants in results.items():
            print(f"\n{name} at batch {MODELS[name][0]}, in examples a second")
            for label, result in entrants.items():
                (speed, peak), (first, _) = result.result(), entrants["ropeway"].result()
                figures = f"{speed:9,.0f}; ratio {first / speed:.2f}; {peak / 2**30:.1f} GiB"
                print(f"  {label:<18}{figures}", flush=True)


if __name__ == "__main__":
    main()
