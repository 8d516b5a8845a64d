"""The program that runs a step on MindSpore ranks."""

import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Collection
from weakref import WeakValueDictionary

import numpy as np

from ropeway.devices.ascend import exchange
from ropeway.devices.ascend.kernels import ON_A_CARD, Kernels
from ropeway.devices.ascend.layout import RankLayout
from ropeway.devices.ascend.ranks import Ranks
from ropeway.devices.ascend.source import Module, module_of, on_the_wire
from ropeway.devices.ascend.state import RankState
from ropeway.devices.graph.ir import Graph
from ropeway.devices.graph.shortcut import shortcut_of
from ropeway.devices.graph.translate import Translation
from ropeway.devices.sharding.layout import Sharding
from ropeway.devices.target import Sent, Tree
from ropeway.errors import UserError

_numbers = itertools.count()
_in_use: WeakValueDictionary[str, "MindSporeProgram"] = WeakValueDictionary()


class MindSporeProgram:
    """A `Program` that runs a translated step in MindSpore worker processes.

    `translate` takes the operators that the device has, and returns the step's translation.
    """

    def __init__(
        self,
        translate: Callable[[Collection[str]], Translation],
        kernels: Kernels,
        layout: RankLayout,
        ranks: Callable[[], Ranks],
        state_shapes: Tree,
        sharding: Sharding,
    ) -> None:
        self._translate, self._kernels = translate, kernels
        self._layout, self._ranks = layout, ranks
        self._name = f"program{next(_numbers)}"
        _in_use[self._name] = self
        self._translation = translate(kernels.lowerings)
        self._graph, self.capacity = self._translation.graph, self._translation.capacity
        self._module = self._module_of(self._graph)
        self._state = RankState(self._name, self._graph, state_shapes, sharding, ranks)

    def _module_of(self, graph: Graph) -> Module:
        return module_of(graph, self._kernels.lowerings, has_bf16=self._kernels.has_bf16)

    @functools.cached_property
    def traffic(self) -> dict[str, float]:
        calls = sum(self._for_a_card.calls.values())
        return self._translation.traffic | {"operators_per_step": calls}

    @functools.cached_property
    def _for_a_card(self) -> Module:
        """The module that a card would run. In a rehearsal, it is not the module that runs."""
        if not self._kernels.is_rehearsal:
            return self._module
        return module_of(self._translate(ON_A_CARD.lowerings).graph, ON_A_CARD.lowerings)

    def compile(self) -> None:
        sources, condition = [self._module.source], None
        if shortcut := shortcut_of(self._graph):
            sources.append(self._module_of(shortcut.graph).source)
            condition = shortcut.condition
        fields = {"program": self._name, "sources": sources, "condition": condition}
        self._loaded_on = self._ranks()  # for `send`, whose thread must not start new ranks
        self._loaded_on.compile("load", [], **fields, keep=list(_in_use))
        if self._layout.is_partial:
            self._require_one_graph()

    def peak_bytes(self) -> int:
        return self._graph.peak_bytes()

    def write(self, state: Tree) -> None:
        self._state.write(state)

    def take_over(self, source: "MindSporeProgram") -> None:
        self._state.take_over(source._state)

    def send(self, shared: Tree, rows: Tree) -> Sent:
        fed = self._translation.fed(shared, rows)
        fed = [x.astype(on_the_wire(x.dtype.name), copy=False) for x in fed]
        by_rank = {rank: [x[:, rank] for x in fed] for rank in self._layout.cards}
        return functools.partial(self._run, self._loaded_on.feed(by_rank, self._name))

    def run(self, shared: Tree, rows: Tree) -> Tree:
        return self.send(shared, rows)()

    def _run(self, chunk: int) -> Tree:
        ranks = self._ranks()
        answers = ranks.ask_all("run", program=self._name, chunk=chunk)
        if self._layout.is_partial:
            answers = exchange.from_ranks(ranks, range(self._layout.size), answers)
        by_output = zip(self._graph.outputs, *answers, strict=True)
        outputs = [np.stack(x, axis=1).astype(node.dtype, copy=False) for node, *x in by_output]
        return self._translation.outputs(outputs)

    def read(self, replica: int = 0) -> Tree:
        return self._state.read(replica)

    def view(self) -> Tree:
        return self._state.view()

    def agree(self, *values: int) -> list[int]:
        if not self._layout.is_partial:
            return list(values)
        return np.max(exchange.from_everyone(self._ranks(), np.array(values)), axis=0).tolist()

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
        if self._kernels.is_rehearsal:
            listings["ascend_step.py"] = self._for_a_card.source
        return listings

    def _require_one_graph(self) -> None:
        """Raises `UserError` unless all hosts use the same operators.

        With other operators, a host could put the gradients into their vector in another order.
        """
        operators = " ".join(sorted(self._kernels.lowerings)).encode()
        own = np.frombuffer(hashlib.sha256(operators).digest(), np.uint8)
        if (exchange.from_everyone(self._ranks(), own) != own).any():
            raise UserError(
                "The job's hosts do not use the same operators, as a check has failed on only "
                "some of them. Run `devices --check` on each, and give them the same software."
            )
