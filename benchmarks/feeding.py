"""How long a fast device waits for data: python benchmarks/feeding.py.

The real loop, batches and augmentation feed a stand-in, which sleeps for a fixed time for each
step and for each batch that it is sent. The stand-in keeps its own account of its idle time.
"""

import functools
import time

import jax
from parts import built_stage

from ropeway.devices.target import Sent, Tree
from ropeway.pipelines.training import loop

SECONDS = 10
# The side of the images, the batch, and the milliseconds of a step and of a batch's transfer.
CASES = (32, 256, 10, 4), (224, 64, 40, 15), (224, 256, 120, 60)


class StandIn:
    """A program that is sent each chunk only when it is to run it."""

    def __init__(self, capacity: int, step_seconds: float, transfer_seconds: float) -> None:
        self.capacity, self.busy_seconds = capacity, 0.0
        self._step_seconds, self._transfer_seconds = step_seconds, transfer_seconds

    def run(self, _shared: Tree, rows: Tree) -> Tree:
        return self._transferred(rows)()

    def agree(self, *values: int) -> list[int]:
        return list(values)

    def _transferred(self, rows: Tree) -> Sent:
        steps = len(jax.tree.leaves(rows)[0])
        time.sleep(steps * self._transfer_seconds)
        return functools.partial(self._take, steps)

    def _take(self, steps: int) -> Tree:
        time.sleep(steps * self._step_seconds)
        self.busy_seconds += steps * self._step_seconds
        return {}


class StandInThatIsSentAhead(StandIn):
    """The same with `send`, as Ropeway's own programs have."""

    def send(self, _shared: Tree, rows: Tree) -> Sent:
        return self._transferred(rows)


def main() -> None:
    print("The share of the time in which the device was idle, the first chunk's way included.")
    for side, size, step, transfer in CASES:
        data = f"dataset=synthetic dataset.shape=[{side},{side},3] dataset.train_size={4 * size}"
        data += " dataset.val_fraction=0 dataset.test_size=8 augment.crop=4 augment.flip=true"
        length = f"train.batch_size={size} train.steps={1000 * SECONDS // step}"
        with built_stage(f"{data} model=resnet_block {length}") as stage:
            trainer, shares = stage.trainer, []
            for kind in StandInThatIsSentAhead, StandIn:
                trainer.program = kind(trainer.program.capacity, step / 1000, transfer / 1000)
                started = time.perf_counter()
                for _ in loop.train(trainer, stage.batches, loop.Progress()):
                    pass
                shares.append(1 - trainer.program.busy_seconds / (time.perf_counter() - started))
        print(
            f"  {size} float32 images of {side} pixels, {step} ms a step, {transfer} ms to send: "
            f"{shares[0]:.1%}, against {shares[1]:.1%} without sending ahead"
        )


if __name__ == "__main__":
    main()
