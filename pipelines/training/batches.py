"""The batches and the run-time inputs of a run's training steps."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from ropeway.devices.target import size_in_bytes
from ropeway.pipelines.data.augmentation import Augmentation, RandomForRows
from ropeway.pipelines.data.order import AUGMENTATION, balanced_positions, batch_positions
from ropeway.pipelines.data.packing import Packing
from ropeway.pipelines.data.seeding import drawn_for
from ropeway.pipelines.data.splits import Batch, HostRows, Split, spread
from ropeway.pipelines.data.trimming import Trimming
from ropeway.pipelines.system.processes import usable_cores
from ropeway.pipelines.training.state import StepInputs

# With smaller slices or more threads, the augmentation threads only wait for the GIL.
_SLICE_BYTES, _MAX_THREADS = 2**20, 8
_FORESEEN_STEPS = 256  # whose shapes are compiled before training starts


@dataclass(frozen=True, eq=False)
class Batches:
    """A run's batches and `StepInputs`, as a function of the seed and the step."""

    split: Split
    batch_size: int
    total_steps: int
    seed: int = 0
    microbatches: int = 1
    lr: float = 1.0
    weight_decay: float = 0.0
    label_smoothing: float = 0.0
    strata: np.ndarray | None = None  # [examples]; if given, all strata are drawn equally often
    augment: Augmentation = field(default_factory=Augmentation)
    host_rows: HostRows = field(default_factory=HostRows)
    shaping: Packing | Trimming | None = None  # how texts lose their padding
    buckets: bytes = b""  # one for each example, if like is to be batched with like

    @property
    def steps_per_epoch(self) -> int:
        return len(self.split) // self.batch_size

    def chunk(self, steps: range) -> tuple[StepInputs, Batch]:
        """Returns the `StepInputs` [calls] and the batches [calls, microbatch size, ...] of steps.

        A step calls the `TrainStep` once for each of its microbatches. Steps count from 0. If
        they have a `shaping`, they must be `alike`.
        """
        positions = self._positions(steps)
        if isinstance(self.shaping, Packing):
            packed = (self.shaping(self.split, x) for x in positions)
            batches = jax.tree.map(lambda *x: np.stack(x), *packed)
        elif self.split.examples.is_random:
            by_step = (self._examples(steps[n : n + 1], x[None]) for n, x in enumerate(positions))
            batches = jax.tree.map(lambda *x: np.concatenate(x), *by_step)
        else:
            batches = self._examples(steps, positions)
        if isinstance(self.shaping, Trimming):
            batches = self.shaping(batches, self.shaping.shape_of(self.split, positions))
        return self._as_calls(steps, batches)

    def choices(self, steps: range) -> tuple[StepInputs, Batch]:
        """Returns what `chunk` does, but for each example only its position and its draws."""
        choices: Batch = {"position": self._positions(steps).astype(np.int32), "draws": {}}
        if self.augment:
            shape = self.batch_size, *self.split.examples.inputs.shape[1:]
            by_step = (self.augment.draws(self._random(step), shape) for step in steps)
            choices["draws"] = jax.tree.map(lambda *x: np.stack(x), *by_step)
        return self._as_calls(steps, choices)

    def look_up(self, examples: Batch, choice: Batch) -> Batch:
        """Returns the example that one of the `choices` stands for, from the whole split's."""
        example = jax.tree.map(lambda x: x[choice["position"]], examples)
        return self.augment.replayed(example, choice["draws"]) if self.augment else example

    def _as_calls(self, steps: range, batches: Batch) -> tuple[StepInputs, Batch]:
        microbatches = self.microbatches
        calls = len(steps) * microbatches
        step_inputs = StepInputs(
            step=np.repeat(np.array(steps, np.int32), microbatches),
            microbatch=np.arange(calls, dtype=np.int32) % microbatches,
            seed=np.full(calls, self.seed, np.uint32),
            lr=np.full(calls, self.lr, np.float32),
            weight_decay=np.full(calls, self.weight_decay, np.float32),
            label_smoothing=np.full(calls, self.label_smoothing, np.float32),
            total_steps=np.full(calls, self.total_steps, np.int32),
        )
        return step_inputs, jax.tree.map(lambda x: x.reshape(calls, -1, *x.shape[2:]), batches)

    def first(self, step: int = 0) -> tuple[StepInputs, Batch]:
        """Returns the scalar inputs and the examples of a step's first microbatch."""
        return jax.tree.map(lambda x: x[0], self.chunk(range(step, step + 1)))

    def alike(self, steps: range) -> range:
        """Returns as many of these steps, from the first on, as have batches of one shape."""
        if not self.shaping:
            return steps
        _, first = next(itertools.groupby(steps, self._shape))
        return steps[: len([*first])]

    def one_of_each_shape(self, start: int) -> list[int]:
        """Returns a step for each shape that the batches have in the first steps from `start`."""
        steps = range(start, self.total_steps)[: _FORESEEN_STEPS if self.shaping else 0]
        return [*{self._shape(step): step for step in steps}.values()]

    def largest(self) -> int:
        """Returns the step that has the largest shape, or any step if all have one shape."""
        if not self.shaping:
            return 0
        steps, stride = range(self.total_steps), self.steps_per_epoch
        epochs = (self._positions(steps[x : x + stride]) for x in steps[::stride])
        return int(np.concatenate([self.shaping.sizes(self.split, x) for x in epochs]).argmax())

    def in_one_shape(self, steps: int, replicas: int) -> "Batches":
        """Returns batches whose first steps have one shape, which also divides among `replicas`."""
        if not self.shaping:
            return self
        positions = self._positions(range(steps))
        return replace(self, shaping=self.shaping.in_one_shape(self.split, positions, replicas))

    def tokens(self, steps: range) -> np.ndarray:
        """Returns each step's number of tokens without padding, if the examples are texts."""
        return self.split.lengths[self._positions(steps)].sum(axis=1)

    def _shape(self, step: int) -> object:
        assert self.shaping
        return self.shaping.shape_of(self.split, self._positions(range(step, step + 1))[0])

    def _positions(self, steps: range) -> np.ndarray:
        if self.strata is None:
            return batch_positions(len(self.split), self.batch_size, self.seed, steps, self.buckets)
        return balanced_positions(self.strata, self.batch_size, self.seed, steps)

    def _examples(self, steps: range, positions: np.ndarray) -> Batch:
        with drawn_for(self.seed, steps[0]):
            if self.augment:
                return self._augmented(steps, positions)
            return self.split.take(positions, self.host_rows)

    def _augmented(self, steps: range, positions: np.ndarray) -> Batch:
        """Returns the augmented examples at `positions` [steps, batch], as [steps, batch, ...].

        A large batch is cut into slices, which are augmented on several threads.
        """
        size = self.batch_size
        if self.augment.mixes_examples:  # then every host needs the whole batch
            augmented = map(self.augment, map(self.split.take, positions), map(self._random, steps))
            return jax.tree.map(lambda *x: np.stack(x), *augmented)
        rows = self.host_rows.of(size)
        batches = self.split.take(positions[:, rows])
        full_slices = size_in_bytes(batches) // len(steps) // _SLICE_BYTES
        max_threads = _MAX_THREADS if self.augment.gains_from_threads else 1
        threads = max(1, min(full_slices, len(rows), usable_cores(), max_threads))

        def augment_slice(index: int, slice_rows: np.ndarray) -> Batch:
            random: Any = RandomForRows(self._random(steps[index]), rows[slice_rows], size)
            start, stop = slice_rows[0], slice_rows[-1] + 1
            return self.augment(jax.tree.map(lambda x: x[index, start:stop], batches), random)

        rows_by_slice = np.array_split(np.arange(len(rows)), threads)
        arguments = itertools.product(range(len(steps)), rows_by_slice)
        with ThreadPoolExecutor(threads) as executor:
            map_slices = executor.map if threads > 1 else map
            slices = list(map_slices(augment_slice, *zip(*arguments, strict=True)))
        joined = jax.tree.map(_join_slices, batches, *slices)
        return joined if self.host_rows.is_whole else spread(joined, rows, positions.shape)

    def _random(self, step: int) -> np.random.RandomState:
        return np.random.RandomState([self.seed, step, AUGMENTATION])


def _join_slices(original: np.ndarray, *slices: np.ndarray) -> np.ndarray:
    """Joins augmented slices into the shape of `original`, without a copy if they are its views."""
    if all(np.may_share_memory(original, x) for x in slices):
        return original
    return np.concatenate(slices).reshape(original.shape)
