"""A step on MindSpore ranks."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ropeway.devices.ascend.kernels import ON_A_CARD, Kernels
from ropeway.devices.ascend.layout import RankLayout
from ropeway.devices.ascend.ranks import Arrays, Ranks
from ropeway.devices.ascend.source import Module, module_of, on_the_wire
from ropeway.devices.graph.translate import Translation
from ropeway.devices.target import Tree
from ropeway.errors import UserError

_numbers = itertools.count()
_in_use: WeakValueDictionary[str, "MindSporeProgram"] = WeakValueDictionary()


class MindSporeProgram:
    """A `Program` that runs a translated step in MindSpore worker processes.

    `translate` is given the operators that the device has.
    """

    def __init__(
        self,
        translate: Callable[[Any], Translation],
        kernels: Kernels,
        layout: RankLayout,
        ranks: Callable[[], Ranks],
    ) -> None:
        self._translate, self._kernels = translate, kernels
        self._layout, self._ranks = layout, ranks
        self._name = f"program{next(_numbers)}"
        _in_use[self._name] = self
        self._translation = translate(kernels.lowerings)
        self._graph, self.capacity = self._translation.graph, self._translation.capacity
        self._module = module_of(self._graph, kernels.lowerings, has_bf16=kernels.has_bf16)
        self._unchanging: dict[int, np.ndarray] = {}  # as written, by position in the state

    @functools.cached_property
    def traffic(self) -> dict[str, float]:
        calls = sum(self._for_a_card.calls.values())
        return self._translation.traffic | {"operators_per_step": calls}

    @functools.cached_property
    def _for_a_card(self) -> Module:
        if not self._kernels.is_rehearsal:
            return self._module
        return module_of(self._translate(ON_A_CARD.lowerings).graph, ON_A_CARD.lowerings)

    def compile(self) -> None:
        source, keep = self._module.source, list(_in_use)
        self._ranks().compile("load", [], program=self._name, source=source, keep=keep)
        if self._layout.is_partial:
            self._require_one_graph()

    def write(self, state: Tree) -> None:
        """What the step never changes goes by its content, so a rank is sent it only once."""
        arrays = _for_the_wire(self._translation.flat_state(state))
        if self._layout.is_partial:
            arrays = self._as_on_rank_0(arrays)
        self._unchanging = {n: x for n, x in enumerate(arrays) if n not in self._graph.updates}
        keys = [_digest(x) if n in self._unchanging else None for n, x in enumerate(arrays)]
        is_missing = self._ask_all("missing", [], keys=keys)[0][0]
        sent = list(itertools.compress(arrays, is_missing))
        self._ask_all("write", sent, program=self._name, keys=keys)

    def run(self, shared: Tree, rows: Tree) -> Tree:
        fed = _for_the_wire(self._translation.fed(shared, rows))
        by_rank = {rank: [x[:, rank] for x in fed] for rank in self._layout.cards}
        answers = self._ranks().ask("run", by_rank, program=self._name)
        if self._layout.is_partial:
            answers = self._from_ranks(range(self._layout.size), answers)
        by_output = zip(self._graph.outputs, *answers, strict=True)
        outputs = [np.stack(x, axis=1).astype(node.dtype, copy=False) for node, *x in by_output]
        return self._translation.outputs(outputs)

    def read(self, replica: int = 0) -> Tree:
        rank = min(self._layout.cards) + replica
        (updated,) = self._ranks().ask("read", {rank: ()}, program=self._name)
        arrays = dict(zip(self._graph.updates, updated, strict=True)) | self._unchanging
        state = [arrays[n].astype(node.dtype) for n, node in enumerate(self._graph.state)]
        return self._translation.state(state)

    def agree(self, *values: int) -> list[int]:
        if not self._layout.is_partial:
            return list(values)
        return np.max(self._from_everyone(np.array(values)), axis=0).tolist()

    def listings(self) -> dict[str, str]:
        used = sorted({node.op for node in self._graph.nodes} & self._kernels.lowerings.keys())
        operators = {
            "format": 1,
            "forms": {op: self._kernels.form_of(op) for op in used},
            "calls": self._module.calls,
            "failed_checks": self._kernels.failures,
        }
        listings = {
            "graph.json": self._graph.to_json(),
            "mindspore_step.py": self._module.source,
            "operators.json": json.dumps(operators, indent=2),
        }
        is_rehearsal = self._kernels.is_rehearsal
        return listings | ({"ascend_step.py": self._for_a_card.source} if is_rehearsal else {})

    def _ask_all(self, request: str, arrays: Arrays, **fields: Any) -> list[Arrays]:
        return self._ranks().ask(request, dict.fromkeys(self._layout.cards, arrays), **fields)

    def _require_one_graph(self) -> None:
        """With other operators, another host could order the gradients' vector differently."""
        operators = " ".join(sorted(self._kernels.lowerings)).encode()
        digests = self._from_everyone(np.frombuffer(hashlib.sha256(operators).digest(), np.uint8))
        if (digests != digests[0]).any():
            raise UserError(
                "The job's hosts do not use the same operators, as a check has failed on only "
                "some of them. Run `devices --check` on each, and give them the same software."
            )

    def _as_on_rank_0(self, arrays: Arrays) -> Arrays:
        """The processes compare digests first, as they nearly always have the same arrays."""
        digests = self._from_everyone(np.array([_digest(x) for x in arrays], "S64"))
        differing = np.flatnonzero((digests != digests[0]).any(axis=0)).tolist()
        if not differing:
            return arrays
        own = [[arrays[n] for n in differing]] * len(self._layout.cards)
        replaced = dict(zip(differing, self._from_ranks([0], own)[0], strict=True))
        return [replaced.get(n, x) for n, x in enumerate(arrays)]

    def _from_everyone(self, own: np.ndarray) -> np.ndarray:
        offers = self._from_ranks(range(self._layout.size), [[own]] * len(self._layout.cards))
        return np.stack([offer for (offer,) in offers])

    def _from_ranks(self, sources: Sequence[int], by_rank: list[Arrays]) -> list[Arrays]:
        """The sources' arrays. Every process calls this with some for each of its ranks.

        The CPU's collective library can only sum floats. So each source puts its bytes, as small
        whole numbers, in a row of its own among zeros, which loses no bit.
        """
        own, tables = by_rank[0], {}
        for rank, arrays in zip(self._layout.cards, by_rank, strict=True):
            content = b"".join(array.tobytes() for array in arrays)
            halves = np.frombuffer(content + bytes(len(content) % 2), np.uint16)
            table = np.zeros((len(sources), len(halves)), np.float32)
            if rank in sources:
                table[sources.index(rank)] = halves
            tables[rank] = [table.ravel()]
        summed = self._ranks().ask("sum_over_ranks", tables)[0][0]
        ends = np.cumsum([array.nbytes for array in own])
        return [
            [
                row[end - x.nbytes : end].copy().view(x.dtype).reshape(x.shape)
                for x, end in zip(own, ends, strict=True)
            ]
            for row in summed.astype(np.uint16).reshape(table.shape).view(np.uint8)
        ]


def _for_the_wire(arrays: Arrays) -> Arrays:
    return [x.astype(on_the_wire(x.dtype.name), copy=False) for x in arrays]


def _digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
