"""The smallest back end: the core operators in NumPy, and no whole operator."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from ropeway.devices.graph.translate import Translation
from ropeway.devices.target import TargetInfo


def conv(node, x, kernel):
    attrs, groups = node.attrs, node.attrs["groups"]
    (down, across), (rows, columns) = attrs["strides"], attrs["dilation"]
    reach = (np.array(kernel.shape[2:]) - 1) * attrs["dilation"] + 1
    padded = np.pad(x, [(0, 0), (0, 0), *attrs["padding"]])
    windows = sliding_window_view(padded, reach, (2, 3))[:, :, ::down, ::across, ::rows, ::columns]
    return np.einsum("nchwyx,ocyx->nohw" if groups == 1 else "nchwyx,cdyx->nchw", windows, kernel)


def matmul(node, a, b):
    return (a.mT if node.attrs["transpose_a"] else a) @ (b.mT if node.attrs["transpose_b"] else b)


def plain(function):
    return lambda _node, *operands: function(*operands)


NAMES = "neg:negative abs exp log sqrt tanh floor sin cos not:logical_not add sub:subtract "
NAMES += "mul:multiply div:divide pow:power max:maximum min:minimum eq:equal lt:less le:less_equal "
NAMES += "and:logical_and or:logical_or select:where cast:copy all_reduce:copy"
LOWERINGS = {
    **{x.partition(":")[0]: plain(getattr(np, x.rpartition(":")[2])) for x in NAMES.split()},
    "logistic": plain(special.expit),
    "erf": plain(special.erf),
    "reshape": lambda node, x: x.reshape(node.shape),
    "broadcast": lambda node, x: np.broadcast_to(x, node.shape),
    "transpose": lambda node, x: x.transpose(node.attrs["permutation"]),
    "reverse": lambda node, x: np.flip(x, node.attrs["axes"]),
    "slice": lambda node, x: x[*map(slice, *(node.attrs[k] for k in ("start", "stop", "step")))],
    "concat": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "reduce_sum": lambda node, x: x.sum(node.attrs["axes"]),
    "reduce_max": lambda node, x: x.max(node.attrs["axes"]),
    "matmul": matmul,
    "conv": conv,
    "take": lambda _node, indices, x: x[indices],
    "segment_sum": lambda node, indices, x: np.bincount(indices, x, node.shape[0]),
}


class NumpyProgram:
    def __init__(self, translation):
        self.translation = translation
        self.capacity, self.traffic = translation.capacity, translation.traffic

    def compile(self):
        pass

    def write(self, state):
        self.state = self.translation.flat_state(state)

    def run(self, shared, rows):
        steps = [self.step(fed) for fed in zip(*self.translation.fed(shared, rows), strict=True)]
        return self.translation.outputs([np.stack(x)[:, None] for x in zip(*steps, strict=True)])

    @np.errstate(all="ignore")
    def step(self, fed):
        graph = self.translation.graph
        inputs = dict(zip(graph.state + graph.fed, self.state + [x[0] for x in fed], strict=True))
        made = graph.walk(inputs, computed)
        for position, node in graph.updates.items():
            self.state[position] = made[node]
        return [made[node] for node in graph.outputs]

    def read(self, replica=0):
        return self.translation.state([x.copy() for x in self.state])

    def agree(self, *values):
        return list(values)

    def listings(self):
        return {"graph.json": self.translation.graph.to_json()}


def computed(node, *operands):
    value = node.attrs["value"] if node.op == "constant" else LOWERINGS[node.op](node, *operands)
    return np.asarray(value).astype(node.dtype)


@dataclass
class NumpyTarget:
    info: TargetInfo

    def load(self, step, signature):
        return NumpyProgram(Translation(step, signature, 1, "device=numpy", ()))

    def peak_memory(self):
        return 0

    def close(self):
        pass


def numpy(replicas, threads):
    return NumpyTarget(TargetInfo("numpy", "a CPU", 1, frozenset({"fp32"}), {}))


DEVICE = f"device=cpu device._target_={__name__}.numpy"
