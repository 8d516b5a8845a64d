"""The program that runs a step as an OpenVINO model, whose results are its next inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ropeway.devices.graph.ir import Graph, Node
from ropeway.devices.graph.translate import Translation
from ropeway.devices.openvino.library import import_openvino
from ropeway.devices.openvino.lowerings import LOWERINGS, held_as, ops
from ropeway.devices.target import Tree

if TYPE_CHECKING:
    from openvino import CompiledModel, Model

    from ropeway.devices.openvino.lowerings import Value


class OpenVinoProgram:
    """A `Program` that runs a translated step in OpenVINO, with one inference for each step."""

    def __init__(
        self, translation: Translation, compile_model: Callable[[Model], CompiledModel]
    ) -> None:
        self._translation, self._compile_model = translation, compile_model
        self.capacity, self.traffic = translation.capacity, translation.traffic

    def compile(self) -> None:
        self._request = self._compile_model(_model(self._translation.graph)).create_infer_request()

    def write(self, state: Tree) -> None:
        self._state = [
            x.astype(held_as(x.dtype), copy=False) for x in self._translation.flat_state(state)
        ]

    def take_over(self, source: OpenVinoProgram) -> None:
        self._state = source._state

    def run(self, shared: Tree, rows: Tree) -> Tree:
        graph, fed = self._translation.graph, self._translation.fed(shared, rows)
        steps = len(fed[0])
        outputs = [np.empty((steps, 1, *node.shape), node.dtype) for node in graph.outputs]
        for step in range(steps):
            inputs = [*self._state, *(np.asarray(x[step, 0], order="C") for x in fed)]
            results = list(self._request.infer(inputs, share_inputs=True).to_tuple())
            for position in graph.updates:
                self._state[position] = results.pop(0)
            for output, result in zip(outputs, results, strict=True):
                output[step, 0] = result
        return self._translation.outputs(outputs)

    def read(self, replica: int = 0) -> Tree:
        pairs = zip(self._state, self._translation.graph.state, strict=True)
        return self._translation.state([x.astype(node.dtype) for x, node in pairs])

    def agree(self, *values: int) -> list[int]:
        return list(values)

    def listings(self) -> dict[str, str]:
        return {"graph.json": self._translation.graph.to_json()}


def _model(graph: Graph) -> Model:
    def lowered(node: Node, *operands: Value) -> Value | list[Value]:
        if node.op == "constant":
            return ops.constant(np.array(node.attrs["value"], held_as(node.dtype)))
        return LOWERINGS[node.op](node, *operands)

    inputs = {x: ops.parameter(list(x.shape), held_as(x.dtype)) for x in (*graph.state, *graph.fed)}
    made = graph.walk(inputs, lowered)
    results = [ops.result(made[node]) for node in (*graph.updates.values(), *graph.outputs)]
    return import_openvino().Model(results, list(inputs.values()), "step")
