"""The interface between the scheduler and the machines that run its jobs."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ropeway.pipelines.scheduling.workers.placement import Placement

Result = TypeVar("Result")


@dataclass(frozen=True)
class Allotment:
    """The number of workers that run at once, and the CPU threads of each."""

    workers: int
    threads: int | None  # for each worker
    note: str = ""  # why there are fewer than the user would expect


class Launcher(Protocol):
    """A provider of workers, on this machine or on a cluster.

    It is built from `launcher._target_`, and is given `tracking` if its constructor takes that.
    """

    def allot(
        self,
        workers: int | None,
        jobs: int,
        placements: Collection[Placement],
        threads: int | None,
    ) -> Allotment:
        """Divides the cores and accelerators among workers, for at most `jobs` jobs at once.

        `workers` and `threads` are the user's settings, or None. The leader calls this again when
        it knows more about the placements.
        """

    def submit(
        self, settings: str, function: Callable[..., Result], *arguments: object
    ) -> Future[Result]:
        """Calls a function in a worker that has only ever served these process settings.

        The caller never has more calls under way than there are workers. The future raises
        `BrokenExecutor` if the worker dies.
        """

    def close(self) -> None:
        """Ends the workers. A job that is still running saves a checkpoint first."""
