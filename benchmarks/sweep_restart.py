"""What a sweep costs when it is started again: 4 rates × 3 seeds of one Fashion-MNIST epoch."""

import tempfile
from pathlib import Path

from harness import ropeway, spread

from ropeway.devices.runtime import cpu_name

SWEEP = "-m dataset=fashion_mnist train.epochs=1 optimizer.lr=0.001,0.003,0.01,0.03 seed=0,1,2"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        first = ropeway(Path(name), SWEEP)
        again = [ropeway(Path(name), SWEEP) for _ in range(3)]
    print(f"Seconds on {cpu_name()}")
    print(f"The whole sweep         {first:.1f}")
    print(f"Again, nothing to do    {spread(again, '.1f')}")
    print(f"Ratio                   {spread([each / first for each in again], '.3f')}")


if __name__ == "__main__":
    main()
