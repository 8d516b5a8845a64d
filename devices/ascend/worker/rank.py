"""One rank: holds programs and their state on its device, and answers Ropeway's requests.

Started as `python rank.py SETTINGS_JSON`. With MS_ROLE=MS_SCHED, it is the ranks' scheduler.
"""

from __future__ import annotations

import ctypes
import importlib.util
import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from ropeway.devices.ascend.worker import wire
else:
    import wire  # beside this script

Arrays = list[np.ndarray]
_PR_SET_PDEATHSIG = 1


class Rank:
    """One rank's programs and their state, on its MindSpore device.

    Each public method is a request. It takes the message's arrays, and returns arrays.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        import mindspore as ms
        from mindspore import communication

        self._ms, self._rank, self._size = ms, settings["rank"], settings["size"]
        self._eager = settings["mode"] == "eager"
        self._programs: dict[str, tuple[Any, list[int]]] = {}
        self._states: dict[str, list[Any]] = {}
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

    def load(self, _: Arrays, program: str, source: str, keep: list[str]) -> Arrays:
        self.unload([], keep)
        file = Path(f"{program}_rank{self._rank}.py").resolve()
        file.write_text(source, encoding="utf-8")
        spec: Any = importlib.util.spec_from_file_location(file.stem, file)
        module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        step = module.step if self._eager else self._ms.jit(module.step)
        self._programs[program] = step, module.UPDATED
        # MindSpore compiles at the first call.
        inputs = module.STATE + module.FED
        zeros = [self._ms.Tensor(np.zeros(shape, dtype)) for _, shape, dtype in inputs]
        for result in step(*zeros):
            result.asnumpy()
        return []

    def unload(self, _: Arrays, keep: list[str]) -> Arrays:
        self._programs = {name: x for name, x in self._programs.items() if name in keep}
        self._states = {name: x for name, x in self._states.items() if name in keep}
        return []

    def write(self, state: Arrays, program: str) -> Arrays:
        self._states[program] = [self._ms.Tensor(array) for array in state]
        return []

    def read(self, _: Arrays, program: str) -> Arrays:
        return [tensor.asnumpy() for tensor in self._states[program]]

    def run(self, fed: Arrays, program: str) -> Arrays:
        (step, updated), state = self._programs[program], self._states[program]
        outputs = []
        for index in range(len(fed[0])):
            results = step(*state, *(self._ms.Tensor(np.asarray(array[index])) for array in fed))
            for offset, position in enumerate(updated):
                state[position] = results[offset]
            outputs.append(results[len(updated) :])
        # Only now does the host wait for the device.
        return [np.stack([row[i].asnumpy() for row in outputs]) for i in range(len(outputs[0]))]

    def peak_memory(self, _: Arrays) -> Arrays:
        return [np.array(self._ms.runtime.max_memory_allocated())]

    def sum_over_ranks(self, arrays: Arrays) -> Arrays:
        """For one vector of float32: the only collective that every back end has."""
        return [self._ms.ops.AllReduce()(self._ms.Tensor(arrays[0])).asnumpy()]


def _die_with(parent: int) -> None:
    """The kernel does it, as a thread could not while MindSpore holds the interpreter's lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)


def main(settings: dict[str, Any]) -> None:
    """Starts a rank, and answers the requests on its socket until that closes."""
    _die_with(settings["parent"])
    rank = Rank(settings)
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        return  # MindSpore serves the ranks from its exit handler, until they leave
    stream = socket.socket(fileno=settings["socket"]).makefile("rwb")
    while True:
        try:
            fields, arrays = wire.receive(stream)
        except EOFError:
            return
        wire.send(stream, {}, getattr(rank, fields.pop("request"))(arrays, **fields))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
