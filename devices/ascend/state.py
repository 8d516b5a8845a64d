"""A program's state on its ranks: putting it there, lending it to other programs, reading it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ropeway.devices.ascend import exchange
from ropeway.devices.ascend.ranks import Arrays, Ranks
from ropeway.devices.ascend.source import on_the_wire
from ropeway.devices.graph.buffers import packed, unpacked
from ropeway.devices.graph.ir import Graph, Node
from ropeway.devices.sharding.layout import LocalShards, Resident, Shaped, Sharding
from ropeway.devices.target import Tree

_VALUES_AT_ONCE = 2**24  # for each rank, so that the host never holds a copy of all the shards


class Region(NamedTuple):
    """Where one array lies in a program's state on each rank, and how it is to be transposed."""

    program: str
    buffer: int
    start: int
    shape: tuple[int, ...]
    permutation: tuple[int, ...]


class RankState:
    """The state of one program, of which each rank holds a copy or its shards."""

    def __init__(
        self, name: str, graph: Graph, shapes: Tree, sharding: Sharding, ranks: Callable[[], Ranks]
    ) -> None:
        self._name, self._graph, self._sharding, self._ranks = name, graph, sharding, ranks
        self._shapes, self._structure = jax.tree.flatten(shapes)
        self._stored = [node.holds for node in graph.state]
        self._fixed = {
            x.position for n, own in enumerate(self._stored) if n not in graph.updates for x in own
        }
        self._unchanging: dict[
            int, np.ndarray
        ] = {}  # the fixed arrays as written, by leaf position

    def write(self, state: Tree) -> None:
        """Sends the state to the ranks.

        An array that never changes is identified by its content, so that a rank receives it only
        once.
        """
        ranks, leaves = self._ranks(), jax.tree.leaves(state)
        lent = self._lent(leaves)
        on_ranks = {self._stored[n][0].position for n in lent}
        arrays = self._as_on_first_process(
            {n: np.asarray(x) for n, x in enumerate(leaves) if n not in on_ranks}
        )
        self._unchanging = {n: x for n, x in arrays.items() if n in self._fixed}
        others = [n for n in range(len(self._stored)) if n not in lent]
        keys = {str(n): None if n in self._graph.updates else self._key(n, arrays) for n in others}
        is_missing = ranks.ask_all("missing", keys=list(keys.values()))[0][0]
        missing = list(itertools.compress(others, is_missing))
        for group in _in_groups(missing, [self._graph.state[n] for n in missing]):
            whole = None if self._sharding else self._buffers(group, arrays, 0)
            cards = ranks.settings.layout.cards
            ranks.ask("receive", {x: whole or self._buffers(group, arrays, x) for x in cards})
        ranks.ask_all("write", program=self._name, keys=keys, lent=lent)

    def take_over(self, source: "RankState") -> None:
        """Takes the buffers of a state that is stored in the same way, on the ranks themselves."""
        assert (self._stored, self._fixed) == (source._stored, source._fixed)
        self._ranks().ask_all("move", source=source._name, program=self._name)
        self._unchanging = source._unchanging

    def read(self, replica: int) -> Tree:
        """Returns a NumPy copy of a replica's state."""
        if self._sharding:
            return jax.tree.map(np.asarray, self.view())
        ranks, graph = self._ranks(), self._graph
        rank = min(ranks.settings.layout.cards) + replica
        (buffers,) = ranks.ask("read", {rank: ()}, program=self._name)
        updated = unpacked([graph.state[n] for n in graph.updates], buffers)
        positions = sorted({*range(len(self._shapes))} - self._fixed)
        leaves = jax.tree.leaves(self.view())
        for n, x in zip(positions, updated, strict=True):
            leaves[n] = x.astype(self._shapes[n].dtype)
        return jax.tree.unflatten(self._structure, map(np.asarray, leaves))

    def view(self) -> Tree:
        """Returns the state as `Resident` arrays, and as written for arrays that never change."""
        leaves: dict[int, Resident | np.ndarray] = {}
        for buffer, own in enumerate(self._stored):
            starts = itertools.accumulate((math.prod(x.shape) for x in own), initial=0)
            for x, start in zip(own, starts, strict=False):
                back = tuple(np.argsort(x.permutation).tolist())
                region = Region(self._name, buffer, start, x.shape, back)
                like = self._shapes[x.position]
                fetch: Any = functools.partial(self._fetch, region, like, is_whole=True)
                fetch_own = functools.partial(self._fetch, region, like, is_whole=False)
                leaves[x.position] = Resident(like.shape, like.dtype, region, fetch, fetch_own)
        leaves |= self._unchanging
        return jax.tree.unflatten(self._structure, [leaves[n] for n in sorted(leaves)])

    def _lent(self, leaves: list[object]) -> dict[int, Region]:
        """Returns the region of each buffer whose array another program holds on the ranks."""
        lent = {}
        for buffer, (first, *more) in enumerate(self._stored):
            region = getattr(leaves[first.position], "place", None)
            if isinstance(region, Region) and not more:
                order = tuple(region.permutation[axis] for axis in first.permutation)
                lent[buffer] = region._replace(permutation=order)
        return lent

    def _as_on_first_process(self, arrays: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Gives every array that is not sharded the values of the first process."""
        if not (ranks := self._ranks()).settings.layout.is_partial:
            return arrays
        whole = {n: x for n, x in arrays.items() if self._sharding.axis_of(x) is None}
        first = exchange.as_on_rank_0(ranks, list(whole.values()))
        return arrays | dict(zip(whole, first, strict=True))

    def _key(self, buffer: int, arrays: dict[int, np.ndarray]) -> str:
        stored = self._stored[buffer]
        form = [(x.shape, x.permutation) for x in stored]
        return f"{exchange.digest(*(arrays[x.position] for x in stored))} {form}"

    def _buffers(self, buffers: list[int], arrays: dict[int, np.ndarray], rank: int) -> Arrays:
        def buffer(n: int) -> np.ndarray:
            node = self._graph.state[n]
            own = {x.position: self._sharding.shard(arrays[x.position], rank) for x in node.holds}
            return packed(node, own).astype(on_the_wire(node.dtype), copy=False)

        return list(map(buffer, buffers))

    def _fetch(self, region: Region, like: Shaped, is_whole: bool) -> LocalShards | np.ndarray:
        ranks = self._ranks()
        layout, is_sharded = ranks.settings.layout, self._sharding.axis_of(like) is not None
        asked = list(layout.cards) if is_sharded else [min(layout.cards)]
        answers, first = ranks.ask("fetch", dict.fromkeys(asked, ()), region=region), min(asked)
        if is_sharded and is_whole and layout.is_partial:
            answers, first = exchange.from_ranks(ranks, range(layout.size), answers), 0
        shards = [x.astype(like.dtype, copy=False) for (x,) in answers]
        if not is_sharded:
            return shards[0]
        piece = self._sharding.joined(shards, like, first)
        return piece.values if is_whole else piece


def _in_groups(buffers: list[int], nodes: list[Node]) -> Iterator[list[int]]:
    ends = itertools.accumulate(node.size for node in nodes)
    numbered = zip(buffers, (end // _VALUES_AT_ONCE for end in ends), strict=True)
    return ([n for n, _ in group] for _, group in itertools.groupby(numbered, lambda x: x[1]))
