"""Where a chunk's batches are made: on the host, or on a device that holds the training split."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ropeway.devices.target import Program, Target, Tree, size_in_bytes
from ropeway.pipelines.training.batches import Batches

# Returns the arguments of `Program.run` for some steps. `Batches.chunk` does that on the host.
Feed = Callable[[Batches, range], tuple[Tree, Tree]]

_SLAB_BYTES = 2**27  # that the host reads at once


def obstacle(batches: Batches, target: Target) -> str:
    """Returns what is missing for a device to make the host's batches, or an empty text."""
    examples, computing = batches.split.examples, batches.augment.needing_the_host
    are_met = {
        "a device that JAX drives": hasattr(target, "hold"),
        "a job on one host": batches.host_rows.is_whole,
        "batches of one shape": not batches.shaping,
        "a dataset without a fingerprint": not examples.is_unread,
        "a dataset without random transforms": not examples.is_random,
        f"batches without augment.{' or augment.'.join(computing)}": not computing,
    }
    return next((need for need, is_met in are_met.items() if not is_met), "")


def held_bytes(batches: Batches) -> int:
    """Returns the size of the training split as a device would hold it."""
    return len(batches.split) * size_in_bytes(batches.split.take(np.zeros(1, int)))


def choose(
    batches: Batches, target: Target, program: Program, needed: int, wish: bool | None
) -> tuple[Feed, int]:
    """Returns the feed for a program, and the bytes that it takes on each device."""
    if should_hold(batches, target, needed, wish):
        return from_the_device(batches, target, program.capacity), held_bytes(batches)
    return Batches.chunk, 0


def should_hold(batches: Batches, target: Target, needed: int, wish: bool | None = None) -> bool:
    """Returns whether a device should hold the split, beside the bytes that a step needs."""
    if wish is not None:
        return wish
    is_read_often = batches.total_steps * batches.batch_size > len(batches.split)
    if not (target.info.memory and is_read_often) or obstacle(batches, target):
        return False
    # The other half is for validation, and for any other program that uses the card.
    return held_bytes(batches) <= (target.info.memory - needed) / 2


def from_the_device(batches: Batches, target: Any, capacity: int) -> Feed:
    """Copies the split to a target, and returns a feed for a program of this capacity."""
    split = batches.split
    count = min(1 + held_bytes(batches) // _SLAB_BYTES, len(split))
    slabs = map(split.take, np.array_split(np.arange(len(split)), count))
    rows_of = target.hold(slabs, len(split), batches.look_up)

    def feed(current: Batches, steps: range) -> tuple[Tree, Tree]:
        step_inputs, choices = current.choices(steps)
        # Every chunk is filled up, so that one compilation serves them all.
        full = jax.tree.map(lambda x: np.resize(x, (capacity, *x.shape[1:])), choices)
        return step_inputs, rows_of(full)

    jax.block_until_ready(feed(batches, range(1)))  # so that compiling counts as no step's time
    return feed
