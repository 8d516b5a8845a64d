"""Worker processes on this machine, each with its own cores and accelerators."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import Future

from ropeway.devices.memory import bytes_text, usable_memory
from ropeway.errors import UserError
from ropeway.pipelines.scheduling.workers.launcher import Allotment, Result
from ropeway.pipelines.scheduling.workers.placement import Placement
from ropeway.pipelines.system.processes import Worker, usable_cores

_WORKER_BYTES = 2**30  # for the libraries and the compiler, before any data or model


class LocalLauncher:
    """A `Launcher` whose workers are processes that share this machine's cores and accelerators."""

    def __init__(self) -> None:
        self.environments: list[dict[str, str]] = []  # the variables of each slot for a worker
        self._workers: dict[int, Worker] = {}  # by slot
        self._started_with: dict[int, tuple[str, dict[str, str]]] = {}  # settings and variables

    def allot(
        self,
        workers: int | None,
        jobs: int,
        placements: Collection[Placement],
        threads: int | None,
    ) -> Allotment:
        cores = usable_cores()
        accelerated = [p for p in placements if p.accelerators]
        by_accelerators = [
            (p.accelerators or 1) // p.replicas if p.visibility_variable else 1 for p in accelerated
        ]
        if workers and by_accelerators and workers > min(by_accelerators):
            raise UserError(
                f"sweep.workers={workers}, but the accelerators suffice for "
                f"{min(by_accelerators)}. Lower it."
            )
        by_cores = [
            max(1, cores // max(p.replicas, threads or 1)) for p in placements if not p.accelerators
        ]
        count, note = min(workers or min([*by_accelerators, *by_cores], default=cores), jobs), ""
        worker_bytes = _WORKER_BYTES + max((p.memory for p in placements), default=0)
        if not workers and (by_memory := max(1, usable_memory() // worker_bytes)) < count:
            count = by_memory
            note = f"The memory holds no more trials of about {bytes_text(worker_bytes)} each."
        self.environments = [{} for _ in range(count)]
        # The placement with the most replicas comes last, so its division of the devices stands.
        for placement in sorted(accelerated, key=lambda p: p.replicas):
            if count > 1 and (variable := placement.visibility_variable):
                devices, size = _visible_devices(variable, placement), placement.replicas
                for slot, environment in enumerate(self.environments):
                    environment[variable] = ",".join(devices[slot * size : (slot + 1) * size])
        return Allotment(count, max(1, cores // count) if count > 1 else None, note)

    def submit(
        self, settings: str, function: Callable[..., Result], *arguments: object
    ) -> Future[Result]:
        def suits(slot: int) -> bool:
            is_alike = self._started_with.get(slot) == (settings, self.environments[slot])
            return slot in self._workers and is_alike and self._workers[slot].is_sound

        slots = range(len(self.environments))
        for surplus in self._workers.keys() - {*slots}:
            self._workers.pop(surplus).close()
        free = [x for x in slots if x not in self._workers or not self._workers[x].is_busy]
        slot = max(free, key=lambda x: (suits(x), x not in self._workers))
        if not suits(slot):
            if slot in self._workers:
                self._workers[slot].close()
            self._workers[slot] = Worker(self.environments[slot], warm=True)
            self._started_with[slot] = settings, self.environments[slot]
        return self._workers[slot].submit(function, *arguments)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.interrupt()
        for worker in self._workers.values():
            worker.close()


def _visible_devices(variable: str, placement: Placement) -> list[str]:
    if visible := os.environ.get(variable):
        return visible.split(",")
    return [str(index) for index in range(placement.accelerators or 0)]
