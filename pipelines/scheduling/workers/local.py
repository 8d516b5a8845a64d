"""Worker processes on this machine, each with its own cores and accelerators."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from ropeway.devices.memory import bytes_text, usable_memory
from ropeway.errors import UserError
from ropeway.pipelines.processes import Worker, usable_cores
from ropeway.pipelines.scheduling.workers.launcher import Allotment, Result
from ropeway.pipelines.scheduling.workers.placement import Placement

_WORKER_BYTES = 2**30  # for the libraries and the compiler, before any data or model


class LocalLauncher:
    """A `Launcher` whose workers are processes that share this machine's cores and cards."""

    def __init__(self) -> None:
        self.environments: list[dict[str, str]] = []  # one for each place that a worker can fill
        self._workers: dict[int, tuple[tuple[str, dict[str, str]], Worker]] = {}

    def allot(
        self,
        workers: int | None,
        trials: int,
        placements: Collection[Placement],
        threads: int | None,
    ) -> Allotment:
        cores = usable_cores()
        accelerated = [p for p in placements if p.accelerators]
        limits = [
            (p.accelerators or 1) // p.replicas if p.visibility_variable else 1 for p in accelerated
        ]
        if workers and limits and workers > min(limits):
            raise UserError(
                f"sweep.workers={workers}, but the accelerators serve {min(limits)}. Lower it."
            )
        by_cores = [
            max(1, cores // max(p.replicas, threads or 1)) for p in placements if not p.accelerators
        ]
        count, note = min(workers or min([*limits, *by_cores], default=cores), trials), ""
        each = _WORKER_BYTES + max((placement.memory for placement in placements), default=0)
        if not workers and (fitting := max(1, usable_memory() // each)) < count:
            count = fitting
            note = f"The memory holds no more trials of about {bytes_text(each)} each."
        self.environments = [{} for _ in range(count)]
        for placement in sorted(accelerated, key=lambda p: p.replicas):  # the widest comes last
            if count > 1 and (variable := placement.visibility_variable):
                cards, size = _visible_cards(variable, placement), placement.replicas
                for place, environment in enumerate(self.environments):
                    environment[variable] = ",".join(cards[place * size : (place + 1) * size])
        return Allotment(count, max(1, cores // count) if count > 1 else None, note)

    def submit(
        self, settings: str, function: Callable[..., Result], *arguments: Any
    ) -> Future[Result]:
        def suits(place: int) -> bool:
            kind, worker = self._workers.get(place, (None, None))
            return (
                worker is not None
                and worker.is_sound
                and kind == (settings, self.environments[place])
            )

        places = range(len(self.environments))
        for surplus in self._workers.keys() - {*places}:
            self._workers.pop(surplus)[1].close()
        free = [p for p in places if p not in self._workers or not self._workers[p][1].is_busy]
        place = max(free, key=lambda p: (suits(p), p not in self._workers))
        if not suits(place):
            if place in self._workers:
                self._workers[place][1].close()
            environment = self.environments[place]
            self._workers[place] = (settings, environment), Worker(environment, warm=True)
        return self._workers[place][1].submit(function, *arguments)

    def close(self) -> None:
        for _, worker in self._workers.values():
            worker.interrupt()
        for _, worker in self._workers.values():
            worker.close()


def _visible_cards(variable: str, placement: Placement) -> list[str]:
    if visible := os.environ.get(variable):
        return visible.split(",")
    return [str(card) for card in range(placement.accelerators or 0)]
