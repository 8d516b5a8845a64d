"""The `Target` and `Program` protocols that every back end implements, and their helpers."""

import functools
import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax

from ropeway.devices.sharding.layout import Sharding
from ropeway.errors import UserError
from ropeway.ranges import Precision

Tree = Any  # a pytree of arrays

# (state, shared, rows) -> (state, outputs), written for one replica. Every replica holds the
# same state and sees the same shared values, and gets its own slice of the leading axis of rows.
Step = Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]

# A chunk of steps that has been sent to a target. Call it once, to take those steps.
Sent = Callable[[], Tree]

# Calls a model's forward pass, and may compute it in a faster way before it is differentiated.
Rewrite = Callable[[Callable[[], Tree]], Tree]

# (examples [count, ...], one example's choices) -> that example as a step is given it.
LookUp = Callable[[Tree, Tree], Tree]

_CHUNK_BYTES, _CHUNK_STEPS = 16 * 2**20, 256


class DeviceAbsent(UserError):
    """The error for a device that this machine lacks, which allows a fallback.

    A device that is present but broken raises a plain `UserError`.
    """


class TooFewDevices(UserError):
    """The error for a job that asks for more devices than there are.

    A dry run catches it, and continues on stand-in devices.
    """


@dataclass(frozen=True)
class Signature:
    """The shapes and types of a step's arguments. `rows` is the global batch."""

    state: Tree
    shared: Tree
    rows: Tree
    max_steps: int | None = None  # the most steps in one call of `run`, if the caller knows
    min_steps: int = 1  # the steps that one call must be able to take

    @classmethod
    def of(
        cls, state: Tree, shared: Tree, rows: Tree, max_steps: int | None = None, min_steps: int = 1
    ) -> "Signature":
        """Returns the signature of a step that takes arrays like these."""

        def shapes(tree: Tree) -> Tree:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)

        return cls(shapes(state), shapes(shared), shapes(rows), max_steps, min_steps)

    def steps_per_chunk(self, more_bytes: int = 0) -> int:
        """Returns how many steps to take in one call, so that a chunk stays small in memory.

        Each step takes the bytes of its rows, plus `more_bytes`.
        """
        fitting = _CHUNK_BYTES // max(size_in_bytes(self.rows) + more_bytes, 1)
        return max(self.min_steps, min(fitting, self.max_steps or _CHUNK_STEPS))


def size_in_bytes(tree: Tree) -> int:
    """Returns the total size of the arrays, or shapes of arrays, in a tree."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


@dataclass(frozen=True)
class TargetInfo:
    """The facts about an open target: its hardware, its replicas and what it can do."""

    name: str  # the device option that is really in use: never "auto"
    hardware: str
    replicas: int
    # The precisions that the target has, and any of "data_parallel", "fsdp", "benchmark", "trace"
    # and "jit". The last means that `jax.jit` computes on this device.
    capabilities: frozenset[str]
    versions: dict[str, str]
    available: int | None = None  # how many accelerators the job could use; None on a CPU
    visibility_variable: str | None = None  # the environment variable that hides accelerators
    share: range | None = None  # this process's replicas, if other processes run the rest
    rewrite: Rewrite = operator.call
    note: str = ""  # what the user must know about this target's results
    tags: dict[str, str] = field(default_factory=dict)  # more facts for the run's record
    memory: int | None = None  # the bytes that each accelerator offers, if it is known
    kernels: str = ""  # the library whose kernels replace the compiler's own, if any
    why_no_kernels: str = ""  # why such kernels were wanted but are unavailable
    # The job sets these two once the target is open.
    sharding: Sharding = field(default_factory=Sharding)  # how every program's state is sharded
    is_dry: bool = False  # whether programs are only going to be examined, and so need not fit

    @property
    def own_replicas(self) -> range:
        """The replicas that this process runs."""
        return self.share or range(self.replicas)

    @property
    def jit_rewrite(self) -> Rewrite:
        """The rewrite for a function that `jax.jit` compiles outside a step.

        The compiler itself partitions such a function, which it cannot do for a custom kernel.
        """
        return self.rewrite if "jit" in self.capabilities and not self.sharding else operator.call

    @property
    def leads(self) -> bool:
        """Whether this process is the job's first, the only one that prints and tracks."""
        return 0 in self.own_replicas

    def label(self, precision: str) -> str:
        """Returns a short name for the target at a precision, such as "cpu ×2 fp32"."""
        count = f" ×{self.replicas}" if self.replicas > 1 else ""
        return f"{self.name}{count} {precision}"

    @property
    def versions_text(self) -> str:
        return ", ".join(f"{package} {version}" for package, version in self.versions.items())


class Program(Protocol):
    """A step that is loaded on a target, with the state that it carries from call to call.

    A program may also have the methods `send`, `view`, `take_over` and `peak_bytes`. The functions
    `send`, `state_in_place`, `hand_over` and `peak_bytes` below describe them.
    """

    capacity: int  # the most steps in one call of `run`
    traffic: dict[str, float]  # one step's operators and bytes moved, if the target can tell

    def compile(self) -> None:
        """Does the one-off work, such as compiling. Call it before every other method."""

    def write(self, state: Tree) -> None:
        """Gives every replica this state. Arrays that the step never changes may be shared."""

    def run(self, shared: Tree, rows: Tree) -> Tree:
        """Takes one step for each entry of shared [steps, ...] and rows [steps, batch, ...].

        It reads only the rows of this process's replicas, and returns the outputs as NumPy arrays
        [steps, replicas, ...]. How steps are grouped into calls never changes a result.
        """

    def read(self, replica: int = 0) -> Tree:
        """Returns a NumPy copy of a replica's state. `replica` counts from this process's first.

        Sharded arrays are gathered, so with a sharded state all of a job's processes must call this
        together.
        """

    def agree(self, *values: int) -> list[int]:
        """Returns each value's maximum over the job's processes, so that they all decide alike."""

    def listings(self) -> dict[str, str]:
        """Returns the program as text, by file name."""


class Target(Protocol):
    """An open device, with its replicas, that turns a step into a `Program`.

    It may also have a method `hold(slabs, count, look_up)`, which keeps `count` examples on every
    replica. That returns a function from choices [capacity, batch, ...] to the rows of a chunk,
    which stay on the device, and of which a program takes as many as it is given shared values.
    """

    info: TargetInfo

    def load(self, step: Step, signature: Signature) -> Program:
        """Traces the step, and refuses it if it cannot run here. Starts and compiles nothing."""

    def peak_memory(self) -> int:
        """Returns the peak bytes used on the accelerators, or else by the computing processes."""

    def close(self) -> None:
        """Releases the devices. The target's programs cannot be used afterwards."""


def on_host() -> AbstractContextManager[None]:
    """Returns a context in which JAX computes on the CPU by default.

    Initial weights and random numbers are made there, so that they are the same for every device.
    """
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def state_in_place(program: Program) -> Tree:
    """Returns a program's state, without a copy if the program offers a `view`.

    The arrays may be JAX arrays or `Resident` ones, and any other program of the same target
    accepts them in `write`. They are valid only until the program's next `run`.
    """
    return getattr(program, "view", program.read)()


def hand_over(source: Program, program: Program) -> None:
    """Gives a program the state of another that has the same step, for rows of another shape.

    A method `take_over(source)` does that without a copy.
    """
    if take_over := getattr(program, "take_over", None):
        take_over(source)
    else:
        program.write(state_in_place(source))


def send(program: Program, shared: Tree, rows: Tree) -> Sent:
    """Sends a chunk to a program, and returns the function that runs it.

    If the program has a `send` method, all work that needs no state is done at once. Another thread
    may call this function while the program runs.
    """
    if sender := getattr(program, "send", None):
        return sender(shared, rows)
    return functools.partial(program.run, shared, rows)


def peak_bytes(program: Program) -> int | None:
    """Returns a program's peak memory on each device in bytes, or None if it cannot tell."""
    return getattr(program, "peak_bytes", lambda: None)()


def require(target: Target, capability: str, setting: str) -> None:
    """Raises a `UserError` that names `setting` if the target lacks a capability."""
    if capability not in target.info.capabilities:
        offered = ", ".join(sorted(target.info.capabilities))
        raise UserError(
            f"device={target.info.name} cannot do {setting}. It offers {offered}. "
            "Change the setting or the device."
        )


def actual_precision(target: Target, precision: Precision) -> Precision:
    """Returns the precision in which a target computes when it is asked for this one."""
    return precision if precision in target.info.capabilities else "fp32"


def require_precision(target: Target, precision: Precision, key: str = "train.precision") -> None:
    """Raises `UserError` if the target cannot compute in this `train.precision`.

    `tf32` permits fewer bits but does not demand them, so fp32 satisfies it too.
    """
    needed = actual_precision(target, precision) if precision == "tf32" else precision
    require(target, needed, f"{key}={precision}")
