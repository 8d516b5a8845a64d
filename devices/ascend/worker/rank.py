"""One rank: holds programs and their state on its device, and answers Ropeway's requests.

Started as `python rank.py SETTINGS_JSON`. With MS_ROLE=MS_SCHED, it is the ranks' scheduler.
"""

from __future__ import annotations

import ctypes
import importlib.util
import itertools
import json
import math
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from io import BufferedRWPair
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ropeway.devices.ascend.worker import wire
else:
    import wire  # beside this script

Arrays = list[np.ndarray]
_PR_SET_PDEATHSIG = 1
_numbers = itertools.count()


class Inbox:
    """The chunks that have arrived, which a thread receives while the rank computes."""

    def __init__(self) -> None:
        self._chunks: dict[tuple[str, int], Arrays] = {}
        self._arrival = threading.Condition()

    def receive(self, stream: BufferedRWPair) -> None:
        with suppress(EOFError, OSError):
            while True:
                fields, arrays = wire.receive(stream)
                with self._arrival:
                    self._chunks[fields["program"], fields["chunk"]] = arrays
                    self._arrival.notify()

    def take(self, program: str, chunk: int) -> Arrays:
        with self._arrival:
            self._arrival.wait_for(lambda: (program, chunk) in self._chunks)
            return self._chunks.pop((program, chunk))

    def drop(self, program: str) -> None:
        """Forgets the chunks that a program has left behind by stopping early."""
        with self._arrival:
            self._chunks = {key: x for key, x in self._chunks.items() if key[0] != program}


class Rank:
    """One rank's programs and their state, on its MindSpore device.

    Each public method is a request. It takes the message's arrays, and returns arrays.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        import mindspore as ms
        from mindspore import communication

        self._ms, self._rank, self._size = ms, settings["rank"], settings["size"]
        self._eager, self._jit_level = settings["mode"] == "eager", settings["jit_level"]
        self.inbox = Inbox()
        # Each program's step and any shortcut, with what they update, and the shortcut's condition.
        self._programs: dict[str, tuple[list[tuple[Any, list[int]]], int | None]] = {}
        self._states: dict[str, list[Any]] = {}
        self._shared: dict[str, dict[str, Any]] = {}  # each program's unchanging tensors, by key
        self._received: list[Any] = []
        ms.set_device(settings["target"], settings["card"])
        if settings["threads"]:
            ms.device_context.cpu.op_tuning.threads_num(settings["threads"])
        if settings["target"] == "Ascend":
            precision = ms.device_context.ascend.op_precision
            # Once named, that mode overrules HF32. Unnamed, it is the default where HF32 exists.
            if (settings["precision_mode"], settings["hf32"]) != ("must_keep_origin_dtype", True):
                precision.precision_mode(settings["precision_mode"])
            precision.conv_allow_hf32(settings["hf32"])
            precision.matmul_allow_hf32(settings["hf32"])
            if settings["deterministic"]:
                ms.set_deterministic(True)
        if self._size > 1:
            communication.init(settings["collectives"])

    def load(
        self, _: Arrays, program: str, sources: list[str], condition: int | None, keep: list[str]
    ) -> Arrays:
        """Imports a program's modules, and compiles each by calling it on zeros."""
        self.unload([], keep)
        imported = list(map(self._imported, sources))
        self._programs[program] = [(step, module.UPDATED) for module, step in imported], condition
        for module, step in imported:
            # MindSpore compiles at the first call, and CANN as each kernel first runs.
            inputs = module.STATE + module.FED
            zeros = [self._ms.Tensor(np.zeros(shape, dtype)) for _, shape, dtype in inputs]
            for result in step(*zeros):
                result.asnumpy()
        if self._size > 1:  # so that waiting for a slower host counts as compiling
            self.sum_over_ranks([np.zeros(1, np.float32)])
        return []

    def attempt(self, inputs: Arrays, source: str) -> Arrays:
        """Calls a module once. Returns the text of any error as bytes, and then the results."""
        try:
            step = self._imported(source)[1]
            results, error = [x.asnumpy() for x in step(*map(self._ms.Tensor, inputs))], ""
        except Exception as raised:  # whatever the vendor raises is the answer
            text = " ".join(word for word in str(raised).split() if word.strip("-"))
            results, error = [], f"{type(raised).__name__}: {text[:200]}"
        return [np.frombuffer(error.encode(), np.uint8), *results]

    def _imported(self, source: str) -> tuple[Any, Any]:
        """Imports a module from its source. Returns it and its step, jitted unless eager."""
        file = Path(f"step{next(_numbers)}_rank{self._rank}.py").resolve()
        file.write_text(source, encoding="utf-8")
        spec: Any = importlib.util.spec_from_file_location(file.stem, file)
        module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if self._eager:
            return module, module.step
        return module, self._ms.jit(module.step, jit_level=self._jit_level)

    def unload(self, _: Arrays, keep: list[str]) -> Arrays:
        """Drops every program, with its state, that `keep` does not name."""
        for by_program in self._programs, self._states, self._shared:
            for name in by_program.keys() - set(keep):
                del by_program[name]
                self.inbox.drop(name)
        return []

    def missing(self, _: Arrays, keys: list[str | None]) -> Arrays:
        """Returns which arrays `write` needs: those without a key, or that no program holds."""
        held = self._shared_tensors()
        return [np.array([key not in held for key in keys], bool)]

    def receive(self, missing: Arrays) -> Arrays:
        """Takes some of the arrays that `write` needs."""
        self._received += map(self._ms.Tensor, missing)
        return []

    def write(self, _: Arrays, program: str, keys: dict[str, Any], lent: dict[str, Any]) -> Arrays:
        """Sets a program's state. Each position is in `keys`, or is `lent` by another program."""
        held, sent, self._received = self._shared_tensors(), iter(self._received), []
        state = {n: held[key] if key in held else next(sent) for n, key in keys.items()}
        state.update((n, self._region(*region)) for n, region in lent.items())
        self._states[program] = [state[n] for n in sorted(state, key=int)]
        self._shared[program] = {key: state[n] for n, key in keys.items() if key}
        self.inbox.drop(program)
        return []

    def move(self, _: Arrays, source: str, program: str) -> Arrays:
        """Gives a program the state of another."""
        for by_program in self._states, self._shared:
            by_program[program] = by_program.pop(source)  # type: ignore[assignment]
        return []

    def fetch(self, _: Arrays, region: list[Any]) -> Arrays:
        return [self._region(*region).asnumpy()]

    def _region(
        self, program: str, buffer: int, start: int, shape: list[int], permutation: list[int]
    ) -> Any:
        """Returns one array of a program's state, without leaving the device."""
        x, size = self._states[program][buffer], math.prod(shape)
        if x.shape != tuple(shape):
            x = x.reshape(-1)[start : start + size].reshape(tuple(shape)).contiguous()
        if permutation != sorted(permutation):
            x = x.permute(tuple(permutation)).contiguous()
        return x

    def _shared_tensors(self) -> dict[Any, Any]:
        return {key: x for shared in self._shared.values() for key, x in shared.items()}

    def read(self, _: Arrays, program: str) -> Arrays:
        """Returns the buffers of the state that the step changes."""
        steps = self._programs[program][0]
        return [self._states[program][n].asnumpy() for n in steps[0][1]]

    def run(self, _: Arrays, program: str, chunk: int) -> Arrays:
        """Takes a chunk's steps, and returns each output as [steps, ...]."""
        (steps, condition), state = self._programs[program], self._states[program]
        fed, outputs = self.inbox.take(program, chunk), []
        for index in range(len(fed[0])):
            step, updated = steps[0 if condition is None or fed[condition][index] else 1]
            results = step(*state, *(self._ms.Tensor(np.asarray(array[index])) for array in fed))
            for offset, position in enumerate(updated):
                state[position] = results[offset]
            outputs.append(results[len(updated) :])
        # Only now does the host wait for the device.
        return [np.stack([row[i].asnumpy() for row in outputs]) for i in range(len(outputs[0]))]

    def peak_memory(self, _: Arrays) -> Arrays:
        return [np.array(self._ms.runtime.max_memory_allocated())]

    def sum_over_ranks(self, arrays: Arrays) -> Arrays:
        """All-reduces one float32 vector, which is the only collective that every back end has."""
        return [self._ms.ops.AllReduce()(self._ms.Tensor(arrays[0])).asnumpy()]


def _die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent dies.

    A watching thread would not work while MindSpore holds the interpreter's lock.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)


def _require_card(card: int) -> None:
    """Exits if MindSpore took another card, which it records in the C library's environment."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    if (taken := int(getenv(b"DEVICE_ID"))) != card:
        sys.exit(
            f"MindSpore moved this rank from card {card} to card {taken}. "
            "Name the job's cards in ASCEND_RT_VISIBLE_DEVICES, and unset DEVICE_ID."
        )


def main(settings: dict[str, Any]) -> None:
    """Starts a rank, and answers the requests on its socket until that closes."""
    _die_with(settings["parent"])
    rank = Rank(settings)
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        return  # MindSpore serves the ranks from its exit handler, until they leave
    _require_card(settings["card"])
    stream = socket.socket(fileno=settings["socket"]).makefile("rwb")
    feed = socket.socket(fileno=settings["feed"]).makefile("rwb")
    threading.Thread(target=rank.inbox.receive, args=(feed,), daemon=True).start()
    while True:
        try:
            fields, arrays = wire.receive(stream)
        except EOFError:
            return
        wire.send(stream, {}, getattr(rank, fields.pop("request"))(arrays, **fields))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
