"""LeNet5 through the bridge, beside the same network written by hand in MindSpore.

Both train on 32×32 images at batch 32, compiled, on MindSpore's CPU back end, in turns.
"""

import subprocess
import tempfile
from pathlib import Path

from harness import last_metrics, ropeway, spread

from ropeway.devices.ascend.vendor import find_python
from ropeway.devices.runtime import cpu_name

STEPS, ROUNDS = 300, 3
DATA = "dataset=synthetic dataset.val_fraction=0"


def main() -> None:
    by_hand = [
        find_python(None)[0],
        str(Path(__file__).with_name("peers") / "mindspore_lenet.py"),
        str(STEPS),
    ]
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as name:
        for _ in range(ROUNDS):
            ropeway(
                Path(name),
                f"device=mindspore_cpu {DATA} train.steps={STEPS}",
            )
            ours.append(last_metrics(Path(name))["perf/images_per_second"])
            theirs.append(float(subprocess.check_output(by_hand, cwd=name).split()[-1]))
    print(f"Images a second on {cpu_name()}: median (range) of {ROUNDS}")
    print(f"Ropeway's bridge   {spread(ours)}")
    print(f"MindSpore by hand  {spread(theirs)}")
    print(f"Ratio              {spread([a / b for a, b in zip(ours, theirs, strict=True)], '.2f')}")


if __name__ == "__main__":
    main()
