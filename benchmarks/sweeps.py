"""What a sweep costs when it is started again, and what each further trial costs."""

import tempfile
from pathlib import Path

from harness import ropeway, spread

from ropeway.devices.runtime import cpu_name

SWEEP = "-m dataset=fashion_mnist train.epochs=1 optimizer.lr=0.001,0.003,0.01,0.03 seed=0,1,2"
FEW, MANY = 6, 46


def restart() -> None:
    with tempfile.TemporaryDirectory() as name:
        first, *again = (ropeway(Path(name), SWEEP).seconds for _ in range(4))
    print(f"12 trials of one epoch: {first:.1f} s, and again {spread(again, '.1f')} s")


def short_trials(count: int) -> tuple[float, int, int]:
    """Returns the seconds of a sweep that hardly trains, and its outputs' files and bytes."""
    with tempfile.TemporaryDirectory() as name:
        cost = ropeway(Path(name), f"-m model=mlp train.steps=20 seed=range({count})")
        sizes = [x.stat().st_size for x in Path(name, "outputs").rglob("*") if x.is_file()]
    return cost.seconds, len(sizes), sum(sizes)


def main() -> None:
    print(f"On {cpu_name()}")
    restart()
    short_trials(1)  # which fills the cache
    pairs = zip(short_trials(FEW), short_trials(MANY), strict=True)
    seconds, files, size = ((many - few) / (MANY - FEW) for few, many in pairs)
    print(f"Each further trial: {seconds:.2f} s, {size / 1e6:.1f} MB in {files:.0f} files")


if __name__ == "__main__":
    main()
