"""A connection from each host to the first, for small values and for heartbeats.

A back end's own rendezvous aborts without saying which host is missing, and a collective can wait
for ever for a host that hangs. So the hosts meet here first, and watch each other.
"""

import json
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ropeway.devices.hosts.finding import Place
from ropeway.errors import Interrupted, RopewayError, RunFailed, UserError

_HEARTBEAT_SECONDS = 1
_GRACE_SECONDS = 20  # for the main thread to record a lost host, before the process exits
_MOST_MESSAGE_BYTES = 2**22


class _Peer:
    """The connection to another host, which carries one JSON message on each line."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._reader = connection, connection.makefile("rb")
        self._sending = threading.Lock()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.name = ""

    def send(self, **message: object) -> None:
        with self._sending, suppress(OSError):  # `_watch` reports a broken connection
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        return dict(json.loads(self._reader.readline(_MOST_MESSAGE_BYTES)))


class Hosts:
    """The connections through which a job's hosts share small values and watch each other."""

    def __init__(self, place: Place, timeout: float) -> None:
        self.place, self.timeout = place, timeout
        self.name = f"Host {place.index} ({socket.gethostname()})"
        self.address = place.coordinator  # this host's address, as the first host sees it
        self.loss = ""  # why the job cannot go on
        self._peers: list[_Peer] = []
        self._ended = threading.Event()

    def gather(self, value: object) -> list[Any]:
        """Returns every host's value, in the order of the hosts. All hosts must call it."""
        if self.place.index:
            self._peers[0].send(value=value)
            return self._next_value(self._peers[0])
        values = [value, *map(self._next_value, self._peers)]
        for peer in self._peers:
            peer.send(value=values)
        return values

    def require_alike(self, what: str, facts: Mapping[str, object]) -> None:
        """Raises `UserError` on every host if any host's `facts` differ from the first host's."""
        if self.place.count == 1:
            return
        (_, first), *others = self.gather(json.loads(json.dumps([self.name, facts])))
        for name, own in others:
            if keys := [key for key in first | own if first.get(key) != own.get(key)]:
                self._ended.set()  # every host has come to this verdict
                raise UserError(
                    f"{name} differs from host 0 in its {what}: {', '.join(keys[:5])}. "
                    "Give every host the same command, code and data."
                )

    def _next_value(self, peer: _Peer) -> Any:
        while True:
            with suppress(queue.Empty):
                return peer.inbox.get(timeout=0.2)
            if self.loss:
                raise RunFailed(self.loss)

    def _accept_other_hosts(self) -> None:
        place, deadline = self.place, time.monotonic() + self.timeout
        try:
            server = socket.create_server((place.coordinator, place.port + 1), backlog=place.count)
        except OSError as error:
            raise UserError(
                f"Host 0 cannot listen on {place.coordinator}:{place.port + 1}: {error.strerror}. "
                "parallel.coordinator must be its own address, "
                "with that port and the one before free."
            ) from error
        present: dict[int, _Peer] = {}
        verdict = ""
        with server:
            while not verdict and (absent := sorted({*range(1, place.count)} - {*present})):
                if (left := deadline - time.monotonic()) <= 0:
                    verdict = self._never_joined(absent)
                    break
                server.settimeout(left)
                with suppress(OSError, ValueError, TypeError, KeyError):  # a timeout, or not a host
                    peer = _Peer(server.accept()[0], self.timeout)
                    hello = peer.receive()
                    peer.name = hello["name"]
                    if hello["count"] != place.count or hello["index"] not in absent:
                        verdict = (
                            f"{peer.name} has a different parallel.hosts, "
                            "or the same index as another host."
                        )
                    present.setdefault(hello["index"], peer)
                    self._peers.append(peer)
        for peer in self._peers:
            peer.send(verdict=verdict)
        if verdict:
            raise RunFailed(verdict)
        self._peers = [present[index] for index in sorted(present)]

    def _connect_to_first_host(self) -> None:
        place, deadline = self.place, time.monotonic() + self.timeout
        while not self._peers:
            try:
                connection = socket.create_connection((place.coordinator, place.port + 1), 5)
                self._peers = [_Peer(connection, self.timeout + 10)]
            except OSError as error:
                if time.monotonic() > deadline:
                    raise RunFailed(self._never_joined([0])) from error
                time.sleep(0.2)
        (peer,) = self._peers
        peer.name, self.address = f"Host 0 ({place.coordinator})", peer.socket.getsockname()[0]
        peer.send(name=self.name, index=place.index, count=place.count)
        try:
            verdict = peer.receive()["verdict"]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise RunFailed(f"{peer.name} died before all hosts had joined.") from error
        if verdict:
            raise RunFailed(verdict)
        peer.socket.settimeout(self.timeout)

    def _never_joined(self, indices: list[int]) -> str:
        return (
            f"Host {', '.join(map(str, indices))} did not join at {self.place.coordinator}:"
            f"{self.place.port + 1} within parallel.timeout={self.timeout:g} seconds. "
            "Start the same command there, and check that the port can be reached."
        )

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(_HEARTBEAT_SECONDS):
            for peer in self._peers:
                peer.send()

    def _watch(self, peer: _Peer) -> None:
        """Receives a peer's messages until it leaves, and stops the job if a host is lost."""
        try:
            while "loss" not in (message := peer.receive()):
                if "farewell" in message:
                    return
                if "value" in message:
                    peer.inbox.put(message["value"])
            loss = message["loss"]
        except TimeoutError:
            loss = f"{peer.name} has been silent for parallel.timeout={self.timeout:g} seconds."
        except (OSError, ValueError):
            loss = f"{peer.name} has died."
        if self.loss or self._ended.is_set():
            return
        self._announce_loss(loss)
        # Print at once, as JAX aborts a process that has lost its coordinator.
        print(f"{loss} Stopping.", file=sys.stderr, flush=True)
        if not self._ended.wait(_GRACE_SECONDS):
            os._exit(RunFailed.exit_code)

    def _announce_loss(self, loss: str) -> None:
        self.loss = loss
        for peer in self._peers:
            peer.send(loss=loss)

    @contextmanager
    def blame(self) -> Iterator[None]:
        """Replaces an error in the block with one that names the lost host, if a host is lost.

        The error of a failed collective does not say which host is missing.
        """
        try:
            yield
        except UserError:  # it is the real cause, even if other hosts have stopped for it too
            raise
        except Exception as error:
            if self._peers:
                time.sleep(0 if self.loss else _HEARTBEAT_SECONDS)
            if self.loss and str(error) != self.loss:
                raise RunFailed(self.loss) from error
            raise

    @contextmanager
    def joined(self) -> Iterator["Hosts"]:
        """Connects the hosts for the length of the block, and tells the others if it fails."""
        if self.place.count == 1:
            yield self
            return
        if self.place.index:
            self._connect_to_first_host()
        else:
            self._accept_other_hosts()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        for peer in self._peers:
            threading.Thread(target=self._watch, args=(peer,), daemon=True).start()
        try:
            with self.blame():
                yield self
        except BaseException as error:
            # When all hosts have agreed to stop for a signal, `detail` says what was saved.
            is_agreed_stop = isinstance(error, Interrupted) and error.detail
            if not (self._ended.is_set() or is_agreed_stop or self.loss):
                cause = error if isinstance(error, RopewayError | Interrupted) else repr(error)
                self._announce_loss(f"{self.name} stopped: {cause}")
            raise
        finally:
            self._ended.set()
            for peer in self._peers:
                peer.send(farewell=True)


ALONE = Hosts(Place(), 0)
