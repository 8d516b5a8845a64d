"""The seam between the scheduler and the machines that it runs on."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ropeway.pipelines.scheduling.workers.placement import Placement

Result = TypeVar("Result")


@dataclass(frozen=True)
class Allotment:
    """The number of workers that run at once, and the CPU threads of each."""

    workers: int
    threads: int | None  # for each of them
    note: str = ""  # why there are fewer than the user would expect


class Launcher(Protocol):
    """A provider of worker processes, on this machine or on a cluster.

    It is built from `launcher._target_`, with `tracking` if it names that.
    """

    def allot(
        self,
        workers: int | None,
        trials: int,
        placements: Collection[Placement],
        threads: int | None,
    ) -> Allotment:
        """Share out the cores and accelerators. Asked again once the placements are known.

        `workers` and `threads` are the user's own numbers.
        """

    def submit(
        self, settings: str, function: Callable[..., Result], *arguments: Any
    ) -> Future[Result]:
        """Call a function in a worker that has served only these process settings.

        No more calls are under way than there are workers. The future raises `BrokenExecutor` if
        the worker dies.
        """

    def close(self) -> None:
        """End the workers. A trial that is still running saves a checkpoint first."""
