"""`launcher=ray`: each worker is a subprocess of a Ray actor, which reserves its resources."""

import logging
import math
import os
from collections.abc import Callable, Collection
from concurrent.futures import BrokenExecutor, Future, wait
from typing import TYPE_CHECKING, Any

from ropeway.conf.schema import TrackingConfig
from ropeway.errors import UserError, missing_extra
from ropeway.pipelines.scheduling.workers import remote
from ropeway.pipelines.scheduling.workers.launcher import Allotment, Result
from ropeway.pipelines.scheduling.workers.local import LocalLauncher
from ropeway.pipelines.scheduling.workers.placement import Placement
from ropeway.pipelines.system.interrupts import signal_handlers_kept
from ropeway.pipelines.system.processes import in_thread
from ropeway.ranges import Count, Natural

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

_LOOPBACK = "127.0.0.1"
_CLOSING_SECONDS = 120


class _Actor:
    """A Ray actor that passes calls to a worker, which needs its own signals and JAX devices."""

    def __init__(self) -> None:
        self._launcher = LocalLauncher()
        self._launcher.allot(1, 1, [], None)

    def call(self, surroundings: remote.Surroundings, *call: Any) -> remote.Outcome:
        def carry_out() -> object:
            surroundings.enter()
            return self._launcher.submit(*call).result()

        return remote.Outcome.of(carry_out)

    def close(self) -> None:
        self._launcher.close()


class RayLauncher:
    """A `Launcher` whose workers run under Ray actors, on a cluster or on this machine."""

    def __init__(
        self,
        address: str | None,
        cpus: Count,
        gpus: Natural,
        npus: Natural,
        tracking: TrackingConfig,
    ) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
        if address is None:  # without this variable, Ray replaces loopback with the host's address
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        try:
            import ray
        except ImportError as error:
            raise missing_extra("launcher=ray", "ray") from error
        self._ray, self._address, self._tracking = ray, address, tracking
        self._resources = {k: x for k, x in {"CPU": cpus, "GPU": gpus, "NPU": npus}.items() if x}
        self._idle: list[tuple[str, ActorHandle]] = []  # each with its last process settings
        self._readiness: dict[ActorHandle, ObjectRef] = {}  # ready once that new actor runs
        self._calls: dict[Future[Any], ActorHandle] = {}

    def _connect(self) -> None:
        where: dict[str, Any] = {"address": self._address}
        if self._address is None:
            where = {"address": "local", "_node_ip_address": _LOOPBACK, "include_dashboard": False}
        try:
            with signal_handlers_kept():
                self._ray.init(logging_level=logging.ERROR, log_to_driver=False, **where)
        except (ConnectionError, ValueError) as error:
            raise UserError(
                f"launcher.address={self._address} reaches no Ray cluster. "
                "Check it with `ray status`."
            ) from error

    def allot(
        self,
        workers: int | None,
        jobs: int,
        placements: Collection[Placement],
        threads: int | None,
    ) -> Allotment:
        if not self._ray.is_initialized():
            self._connect()
        machines = [machine for machine in self._ray.nodes() if machine["Alive"]]
        remote.require_reachable_store(self._tracking, [x["NodeManagerHostname"] for x in machines])
        self._surroundings = remote.Surroundings.here(self._tracking)
        capacity = sum(
            min(
                math.floor(machine["Resources"].get(kind, 0) / x)
                for kind, x in self._resources.items()
            )
            for machine in machines
        )
        if not capacity and not (workers and self._address):  # a cluster may grow on demand
            needs = " ".join(f"launcher.{kind.lower()}s={x}" for kind, x in self._resources.items())
            raise UserError(f"No node of the Ray cluster has {needs}. Ask for less.")
        if any(x.accelerators for x in placements) and self._resources.keys() == {"CPU"}:
            raise UserError(
                "The trials would all share the node's accelerators. "
                "Set launcher.gpus or launcher.npus, or device=cpu."
            )
        count = workers if workers and self._address else min(workers or capacity, capacity)
        return Allotment(min(count, jobs), self._resources["CPU"])

    def submit(
        self, settings: str, function: Callable[..., Result], *arguments: object
    ) -> Future[Result]:
        if idle := sorted(self._idle, key=lambda entry: entry[0] != settings):
            self._idle.remove(idle[0])
        actor = idle[0][1] if idle else self._new_actor()
        # The variables travel as an argument, since Ray logs those of a runtime environment.
        surroundings = self._surroundings.for_call()
        answer: ObjectRef = actor.call.remote(surroundings, settings, function, *arguments)

        def result() -> Result:
            try:
                outcome = self._ray.get(answer)
            except self._ray.exceptions.RayError as error:
                self._ray.kill(actor)
                raise BrokenExecutor(str(error).splitlines()[0]) from error
            finally:
                self._readiness.pop(actor, None)
            starting = list(self._readiness.values())
            if starting and self._ray.wait(starting, num_returns=len(starting), timeout=0)[1]:
                self._ray.kill(actor)  # to free the resources that a new actor is waiting for
            else:
                self._idle.append((settings, actor))
            return outcome.unwrapped()

        call = in_thread(result)
        self._calls = {x: busy for x, busy in self._calls.items() if not x.done()} | {call: actor}
        return call

    def _new_actor(self) -> "ActorHandle":
        needs = dict(self._resources)
        options = {
            "num_cpus": needs.pop("CPU"),
            "num_gpus": needs.pop("GPU", 0),
            "resources": needs,
        }
        actor: Any = self._ray.remote(_Actor).options(max_concurrency=2, **options).remote()
        self._readiness[actor] = actor.__ray_ready__.remote()
        return actor

    def close(self) -> None:
        if not self._ray.is_initialized():
            return
        actors = [actor for call, actor in self._calls.items() if not call.done()]
        actors += [actor for _, actor in self._idle]
        closings: list[ObjectRef] = [actor.close.remote() for actor in actors]
        if closings:
            self._ray.wait(closings, num_returns=len(closings), timeout=_CLOSING_SECONDS)
        wait(self._calls, timeout=5)
        self._ray.shutdown()
