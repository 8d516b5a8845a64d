"""LeNet5 and ResNet-20 through the bridge, beside the same networks written by hand in MindSpore.

Both sides train on 32×32 images at batch 32, compiled, on MindSpore's CPU back end, in turns. It
also counts the MindSpore calls in a step of four models.
"""

import os
import subprocess
import tempfile
from pathlib import Path

from harness import last_metrics, ropeway, spread

from ropeway.devices.ascend.vendor import find_python
from ropeway.devices.runtime import cpu_name

ROUNDS = 3
MODELS = {"lenet5": (1, 300), "resnet20": (3, 30)}  # the images' channels, and the steps
DATA = "dataset=synthetic dataset.val_fraction=0 dataset.test_size=0"
# Small, or the loss would reach 0, and the CPU would spend its time on subnormal numbers.
RATE = 1e-5
PEER = Path(__file__).with_name("peers") / "with_mindspore.py"
# The second has the developers' switch that Ropeway sets, so that no waiting thread spins.
PEERS = {"by hand": {}, "by hand, tuned": {"MS_DEV_RUNTIME_CONF": "graph_pipeline:False"}}
SIDES = {"lenet5": 32, "resnet20": 32, "resnet50": 224, "mobilenet_v2": 224}
MODES = "parallel=single", "parallel=data", "parallel=data train.sync_batch_norm=false"


def compare(model: str, channels: int, steps: int, folder: Path) -> None:
    overrides = f"model={model} {DATA} dataset.shape=[32,32,{channels}] train.steps={steps}"
    by_hand = [find_python(None)[0], str(PEER), model, str(steps), str(RATE)]
    ours: list[float] = []
    theirs: dict[str, list[float]] = {name: [] for name in PEERS}
    for _ in range(ROUNDS):
        ropeway(folder, f"device=mindspore_cpu {overrides} optimizer.lr={RATE}")
        ours.append(last_metrics(folder)["perf/examples_per_second"])
        for name, variables in PEERS.items():
            printed = subprocess.check_output(by_hand, cwd=folder, env=os.environ | variables)
            theirs[name].append(float(printed.split()[-1]))
    print(f"\n{model}\n{'through the bridge':<20}{spread(ours)}")
    for name, speeds in theirs.items():
        ratios = [a / b for a, b in zip(ours, speeds, strict=True)]
        print(f"{name:<20}{spread(speeds)}; the bridge's ratio {spread(ratios, '.2f')}")


def count_calls(model: str, side: int, folder: Path) -> None:
    overrides = f"device=mindspore_cpu model={model} {DATA} dataset.shape=[{side},{side},3]"
    cells = []
    for mode in MODES:
        ropeway(folder, f"{overrides} {mode} train.steps=1 train.batch_size=4")
        metrics = last_metrics(folder)
        calls, sums = (metrics.get(f"perf/{x}_per_step", 0) for x in ("operators", "collectives"))
        cells.append(f"{calls:,.0f} ({sums:.0f})")
    print(f"{model:<20}{'; '.join(cells)}", flush=True)


def main() -> None:
    print(f"Images a second on {cpu_name()}: median (range) of {ROUNDS}")
    with tempfile.TemporaryDirectory() as folder:
        for model, (channels, steps) in MODELS.items():
            compare(model, channels, steps, Path(folder))
        print(f"\nCalls in a step (all-reduces), with {'; '.join(MODES)}")
        for model, side in SIDES.items():
            count_calls(model, side, Path(folder))


if __name__ == "__main__":
    main()
