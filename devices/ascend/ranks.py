"""The worker processes: starting them, asking them, and noticing when one dies or hangs."""

import atexit
import itertools
import json
import logging
import math
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ropeway.devices.ascend.layout import RankLayout
from ropeway.devices.ascend.rendezvous import plan_rendezvous
from ropeway.devices.ascend.vendor import WORKER
from ropeway.devices.ascend.worker import wire
from ropeway.devices.hosts.rendezvous import Hosts
from ropeway.errors import RunFailed

Arrays = list[np.ndarray]
_POLL_SECONDS = 0.5
_LOG_LINES = 12
_QUIET_SECONDS = 10  # a longer compilation is reported, and then again each minute


@dataclass(frozen=True)
class RankSettings:
    """The settings with which ranks are started. Idle ranks are reused only if these are equal."""

    python: str
    layout: RankLayout
    timeout: float
    compile_timeout: float
    worker: dict[str, Any]  # for worker/rank.py
    hosts: Hosts

    def command(self, rank: int, **more: object) -> list[str]:
        """Returns the command line that starts a rank."""
        place = {"rank": rank, "size": self.layout.size, "card": self.layout.own_card(rank)}
        return [self.python, str(WORKER / "rank.py"), json.dumps(self.worker | place | more)]


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Blocks SIGTERM for the processes started in the block, in all of their threads.

    A job's scheduler sends SIGTERM to every process, but the last checkpoint still needs the ranks.
    Ignoring the signal would not be enough, as MindSpore sets handlers of its own.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Process:
    """The process of one rank, or of MindSpore's scheduler if `rank` is None."""

    def __init__(
        self, settings: RankSettings, rank: int | None, env: dict[str, str], folder: Path
    ) -> None:
        self.name = "The ranks' scheduler" if rank is None else f"Rank {rank}"
        self.log = folder / ("scheduler.log" if rank is None else f"rank{rank}.log")
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(settings.timeout)
        self.stream = self.socket.makefile("rwb")
        # Chunks have their own socket, so that they can arrive while a request is running.
        self._feed, their_feed = socket.socketpair()
        self.feed = self._feed.makefile("rwb")
        descriptors = {"socket": theirs.fileno(), "feed": their_feed.fileno()}
        with theirs, their_feed, self.log.open("w") as log, _sigterm_blocked():
            # In a new session, the rank gets no Ctrl-C, and can be killed with its children.
            self.process = subprocess.Popen(
                settings.command(rank or 0, parent=os.getpid(), **descriptors),
                env=env,
                cwd=folder,  # MindSpore leaves files in its working folder
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=list(descriptors.values()),
                start_new_session=True,
            )

    def fileno(self) -> int:
        return self.socket.fileno()

    def hang_up(self) -> None:
        for connection in self.stream, self.socket, self.feed, self._feed:
            with suppress(OSError):
                connection.close()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def report(self, what: str) -> str:
        lines = [line for line in self.log.read_text(errors="replace").splitlines() if line.strip()]
        tail = [f"  {line[:300]}" for line in lines[-_LOG_LINES:]] or ["  (nothing)"]
        return "\n".join([f"{self.name} {what}. Its log, {self.log}, ends with:", *tail])


class Ranks:
    """The MindSpore worker processes that this process starts, one for each of its ranks."""

    def __init__(self, settings: RankSettings) -> None:
        self.settings, self.is_open = settings, True
        self._folder = Path(tempfile.mkdtemp(prefix="ropeway-ranks-"))
        patience = max(settings.timeout, settings.compile_timeout)
        collectives = settings.worker["collectives"]
        plan = plan_rendezvous(settings.layout, collectives, patience, settings.hosts)
        self._ranks = {n: _Process(settings, n, env, self._folder) for n, env in plan.ranks.items()}
        self._all = list(self._ranks.values())
        if plan.scheduler:
            self._all.append(_Process(settings, None, plan.scheduler, self._folder))
        self.pids = [rank.process.pid for rank in self._ranks.values()]
        self._feeder, self._chunks = ThreadPoolExecutor(1), itertools.count()
        atexit.register(self.close)

    def feed(self, arrays: Mapping[int, Sequence[np.ndarray]], program: str) -> int:
        """Sends the ranks a chunk, from any thread, and returns its number for the `run` request.

        It never fails or waits for long. If a rank has died, the `run` request reports that.
        """
        fields = {"program": program, "chunk": (number := next(self._chunks))}

        def send() -> None:
            for rank, own in arrays.items():
                wire.send(self._ranks[rank].feed, fields, own)

        wait([self._feeder.submit(send)], _POLL_SECONDS)
        return number

    def ask(
        self, request: str, arrays: Mapping[int, Sequence[np.ndarray]], **fields: object
    ) -> list[Arrays]:
        """Sends a request to the ranks that `arrays` names, and returns their answers in order."""
        return self._exchange({"request": request, **fields}, arrays, compiles=False)

    def ask_all(self, request: str, **fields: object) -> list[Arrays]:
        """Sends a request without arrays to all of this process's ranks, as `ask` does."""
        return self.ask(request, dict.fromkeys(self.settings.layout.cards, ()), **fields)

    def compile(self, request: str, arrays: Arrays, **fields: object) -> list[Arrays]:
        """Sends all ranks a request that makes them compile, which has its own time limit."""
        everyone = dict.fromkeys(self._ranks, arrays)
        return self._exchange({"request": request, **fields}, everyone, compiles=True)

    def _exchange(
        self,
        fields: dict[str, object],
        arrays: Mapping[int, Sequence[np.ndarray]],
        *,
        compiles: bool,
    ) -> list[Arrays]:
        waiting = [self._ranks[rank] for rank in arrays]
        answers: dict[_Process, Arrays] = {}
        limit = "compile_timeout" if compiles else "timeout"
        started, next_notice = time.monotonic(), _QUIET_SECONDS if compiles else math.inf
        try:
            for rank, own in zip(waiting, arrays.values(), strict=True):
                wire.send(rank.stream, fields, own)
            while silent := [rank for rank in waiting if rank not in answers]:
                if loss := self.settings.hosts.loss:
                    self._kill()
                    raise RunFailed(loss)
                seconds = time.monotonic() - started
                if seconds > getattr(self.settings, limit) or self._dead():
                    self._fail(silent, limit)
                if seconds > next_notice:
                    _log_compile_time(seconds)
                    next_notice += 60
                for rank in select.select(silent, [], [], _POLL_SECONDS)[0]:
                    answers[rank] = wire.receive(rank.stream)[1]
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                rank.process.wait(2)
            self._fail([rank], "timeout")
        except KeyboardInterrupt:
            self._kill()  # half-way through a message, they cannot be asked again
            raise
        return [answers[rank] for rank in waiting]

    def _dead(self) -> list[_Process]:
        return [each for each in self._all if each.process.poll() is not None]

    def _fail(self, silent: list[_Process], limit: str) -> NoReturn:
        # MindSpore's scheduler brings the other ranks down when one misses its heartbeats.
        scheduler_log = self._all[-1].log.read_text(errors="replace")
        late = {
            int(number) for number in re.findall(r"The node: (\d+) is timed out", scheduler_log)
        }
        dead = self._dead()
        if hung := [rank for n, rank in self._ranks.items() if n in late and rank not in dead]:
            reports = [rank.report("hangs: it missed MindSpore's heartbeats") for rank in hung]
        elif dead:
            reports = [each.report(_ending(each.process.returncode)) for each in dead]
        else:
            hang = f"did not answer within device.{limit}={getattr(self.settings, limit):g} seconds"
            reports = [rank.report(hang) for rank in silent]
        self._kill()
        raise RunFailed("\n".join(reports))

    def _kill(self) -> None:
        self.is_open = False
        atexit.unregister(self.close)
        for each in self._all:
            each.kill()
            each.hang_up()

    def close(self) -> None:
        if not self.is_open:
            return
        if self.settings.layout.is_partial:
            # Other processes' ranks may still be inside their last collective with ours.
            for rank in self._ranks.values():
                rank.hang_up()
            for each in self._all:
                with suppress(subprocess.TimeoutExpired):
                    each.process.wait(20)
        self._kill()
        shutil.rmtree(self._folder, ignore_errors=True)


def _log_compile_time(seconds: float) -> None:
    logging.getLogger(__name__).info(
        f"MindSpore is compiling, for {seconds:.0f} seconds so far. "
        "On a card, the first time can take many minutes."
    )


def _ending(code: int) -> str:
    return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"


_idle: list[Ranks] = []  # MindSpore takes seconds to import, so the last ranks wait for more work


def acquire(settings: RankSettings) -> Ranks:
    """Returns the idle ranks if they are alive and have these settings, or starts new ones."""
    if _idle:
        ranks = _idle.pop()
        if ranks.settings == settings and not ranks._dead():
            return ranks
        ranks.close()
    return Ranks(settings)


def release(ranks: Ranks) -> None:
    """Unloads the ranks' programs, and keeps their processes for the next `acquire`."""
    if not ranks.is_open:
        return
    with suppress(RunFailed):  # their work is done, so a death now fails nothing
        ranks.ask_all("unload", keep=[])
        close_idle()
        _idle.append(ranks)


def close_idle() -> None:
    """Ends the ranks that wait for more work, and so frees their cards."""
    while _idle:
        _idle.pop().close()
