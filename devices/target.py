"""What every back end offers."""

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
# same state and sees the same shared values, and its own part of the leading axis of rows.
Step = Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]

# A chunk of steps that has been sent to a target. Calling it, once, takes those steps.
Sent = Callable[[], Tree]

# Calls a model's forward pass, and may compute it in a faster way before it is differentiated.
Rewrite = Callable[[Callable[[], Tree]], Tree]

_CHUNK_BYTES, _CHUNK_STEPS = 16 * 2**20, 256


class DeviceAbsent(UserError):
    """The error for a device that this machine lacks, which allows a fallback.

    A device that is present but broken raises a plain `UserError`.
    """


class TooFewDevices(UserError):
    """The error for a job that asks for more devices than there are. A dry run goes on."""


@dataclass(frozen=True)
class Signature:
    """The shapes and types of a step's arguments. `rows` is the global batch."""

    state: Tree
    shared: Tree
    rows: Tree
    max_steps: int | None = None  # in one call of `run`, if the caller knows
    min_steps: int = 1  # that one call must be able to take

    @classmethod
    def of(
        cls, state: Tree, shared: Tree, rows: Tree, max_steps: int | None = None, min_steps: int = 1
    ) -> "Signature":
        def shapes(tree: Tree) -> Tree:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)

        return cls(shapes(state), shapes(shared), shapes(rows), max_steps, min_steps)

    def steps_per_chunk(self, more_bytes: int = 0) -> int:
        """How many steps to take at once, so that their rows and `more_bytes` each stay small."""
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
    # The precisions, "data_parallel", "fsdp", "benchmark", "trace", and "jit" if `jax.jit` computes
    # on it.
    capabilities: frozenset[str]
    versions: dict[str, str]
    available: int | None = None  # accelerators that it could use; None on a CPU
    visibility_variable: str | None = None  # limits a process to some of those
    share: range | None = None  # this process's replicas, if others have the rest
    rewrite: Rewrite = operator.call
    note: str = ""  # what the user must know about results from here
    tags: dict[str, str] = field(default_factory=dict)  # more facts for the run's record
    memory: int | None = None  # the bytes that each accelerator offers, if it is known
    kernels: str = ""  # any that compute in place of its compiler's own
    why_no_kernels: str = ""  # if it should have some, and they cannot be had
    # The job sets these two once the target is open.
    sharding: Sharding = field(default_factory=Sharding)  # of every program's state
    is_dry: bool = False  # whether programs are only going to be examined, and so need not fit

    @property
    def own_replicas(self) -> range:
        return self.share or range(self.replicas)

    @property
    def leads(self) -> bool:
        """Of the processes in one job, only the leader prints and tracks."""
        return 0 in self.own_replicas

    def label(self, precision: str) -> str:
        count = f" ×{self.replicas}" if self.replicas > 1 else ""
        return f"{self.name}{count} {precision}"

    @property
    def versions_text(self) -> str:
        return ", ".join(f"{package} {version}" for package, version in self.versions.items())


class Program(Protocol):
    """A step on a target, and the state that it carries from call to call.

    It may also have `send`, `view` and `peak_bytes`, which the functions below describe.
    """

    capacity: int  # the most steps in one call of `run`
    traffic: dict[str, float]  # what one step moves, where the target can tell

    def compile(self) -> None:
        """Do the one-off work. Comes before every other call."""

    def write(self, state: Tree) -> None:
        """Give every replica this state. Arrays that the step never changes may be shared."""

    def run(self, shared: Tree, rows: Tree) -> Tree:
        """Take shared [steps, ...] and rows [steps, batch, ...] through the step, in order.

        Only the rows of this process's replicas are read. Returns the outputs as NumPy arrays
        [steps, replicas, ...]. How steps are grouped into calls never changes a result.
        """

    def read(self, replica: int = 0) -> Tree:
        """A NumPy copy of a replica's state, counted from this process's first.

        Sharded arrays come whole, so all of a job's processes must then ask together.
        """

    def agree(self, *values: int) -> list[int]:
        """The largest of each value over the job's processes, so that all of them decide alike."""

    def listings(self) -> dict[str, str]:
        """The program as text, by file name."""


class Target(Protocol):
    """An open device, with its replicas, that turns a step into a `Program`."""

    info: TargetInfo

    def load(self, step: Step, signature: Signature) -> Program:
        """Trace the step, and refuse it if it cannot run here. Starts and compiles nothing."""

    def peak_memory(self) -> int:
        """The most bytes in use so far: on the accelerators, or else by the processes at work."""

    def close(self) -> None:
        """Release the devices. The programs are of no use afterwards."""


def on_host() -> AbstractContextManager[None]:
    """Returns a context in which JAX computes on the CPU by default.

    Initial weights and random numbers are made there, so that they are the same for every device.
    """
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def state_in_place(program: Program) -> Tree:
    """Returns a program's state, without a copy if the program offers a `view`.

    Its arrays may be JAX's own or `Resident` ones, which the `write` of the target's other programs
    takes. They are valid only until the program's next `run`.
    """
    return getattr(program, "view", program.read)()


def send(program: Program, shared: Tree, rows: Tree) -> Sent:
    """Does all of a `run` that needs no state, if the program can `send` ahead.

    It may be called from another thread while the program runs.
    """
    if sender := getattr(program, "send", None):
        return sender(shared, rows)
    return functools.partial(program.run, shared, rows)


def peak_bytes(program: Program) -> int | None:
    """Returns the most memory that a program will take on each device, if it can tell."""
    return getattr(program, "peak_bytes", lambda: None)()


def require(target: Target, capability: str, setting: str) -> None:
    """Raises a `UserError` that names `setting` if the target lacks a capability."""
    if capability not in target.info.capabilities:
        offered = ", ".join(sorted(target.info.capabilities))
        raise UserError(
            f"device={target.info.name} cannot do {setting}. It offers {offered}. "
            "Change the setting or the device."
        )


def require_precision(target: Target, precision: Precision, key: str = "train.precision") -> None:
    """Raises `UserError` if the target cannot compute in this `train.precision`.

    `tf32` only allows fewer bits, so a target without it computes in fp32.
    """
    require(target, "fp32" if precision == "tf32" else precision, f"{key}={precision}")
