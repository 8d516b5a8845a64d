"""A step on MindSpore ranks."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ropeway.devices.ascend.layout import RankLayout
from ropeway.devices.ascend.ranks import Arrays, Ranks
from ropeway.devices.ascend.source import module_source
from ropeway.devices.graph.translate import Translation
from ropeway.devices.target import Tree

_numbers = itertools.count()
_in_use: WeakValueDictionary[str, "MindSporeProgram"] = WeakValueDictionary()


class MindSporeProgram:
    """A `Program` that runs a translated step in MindSpore worker processes."""

    def __init__(
        self, translation: Translation, layout: RankLayout, ranks: Callable[[], Ranks]
    ) -> None:
        self._translation, self._layout, self._ranks = translation, layout, ranks
        self._name = f"program{next(_numbers)}"
        _in_use[self._name] = self
        self._source = module_source(translation.graph)
        self.capacity, self.traffic = translation.capacity, translation.traffic

    def _ask_all(self, request: str, arrays: Arrays, **fields: Any) -> list[Arrays]:
        same = dict.fromkeys(self._layout.cards, arrays)
        return self._ranks().ask(request, same, program=self._name, **fields)

    def compile(self) -> None:
        self._ask_all("load", [], source=self._source, keep=list(_in_use))

    def write(self, state: Tree) -> None:
        leaves = self._translation.flat_state(state)
        if self._layout.is_partial:
            (leaves,) = self._from_ranks([0], [leaves] * len(self._layout.cards))
        self._ask_all("write", leaves)

    def run(self, shared: Tree, rows: Tree) -> Tree:
        fed = self._translation.fed(shared, rows)
        by_rank = {rank: [x[:, rank] for x in fed] for rank in self._layout.cards}
        answers = self._ranks().ask("run", by_rank, program=self._name)
        if self._layout.is_partial:
            answers = self._from_ranks(range(self._layout.size), answers)
        return self._translation.outputs([np.stack(x, axis=1) for x in zip(*answers, strict=True)])

    def read(self, replica: int = 0) -> Tree:
        rank = min(self._layout.cards) + replica
        (leaves,) = self._ranks().ask("read", {rank: ()}, program=self._name)
        return self._translation.state(leaves)

    def agree(self, *values: int) -> list[int]:
        if not self._layout.is_partial:
            return list(values)
        own = [[np.array(values)]] * len(self._layout.cards)
        offers = self._from_ranks(range(self._layout.size), own)
        return np.max(offers, axis=(0, 1)).tolist()

    def listings(self) -> dict[str, str]:
        return {"graph.json": self._translation.graph.to_json(), "mindspore_step.py": self._source}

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
