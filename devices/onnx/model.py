"""From a function of a batch to an ONNX model whose batch size is free.

The neutral graph has static shapes. So the function is translated for two batch sizes, and an
axis whose size differs between the two follows the batch.
"""

import os
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import jax
import numpy as np
import onnx
from onnx import TensorProto, helper

from ropeway.devices.graph.ir import Node
from ropeway.devices.graph.translate import Translation
from ropeway.devices.onnx.lowerings import INPUT, LOWERINGS, BatchBound, Size, Writer
from ropeway.devices.target import Signature
from ropeway.errors import UserError

OPSET = 13  # old enough for every compiler that we know of
_BATCHES = 101, 102  # unlike any layer's size, so that the two graphs are simplified alike
Forward = Callable[[jax.Array], dict[str, jax.Array]]


def serialized(forward: Forward, example_shape: tuple[int, ...], metadata: dict[str, str]) -> bytes:
    translation, other = (_translated(forward, (size, *example_shape)) for size in _BATCHES)
    graph, wider = translation.graph, other.graph
    twins: dict[Node, Any] = dict(zip_longest(graph.names(), wider.names()))

    def sizes(node: Node) -> list[Size]:
        pairs = zip(node.shape, twins[node].shape, strict=True)
        return [(more - size, size - (more - size) * _BATCHES[0]) for size, more in pairs]

    writer, made = Writer(sizes), {graph.fed[0]: INPUT}
    for node in graph.nodes:
        writer.layer, twin = node.layer, twins[node]
        try:
            if twin is None or twin.op != node.op:
                raise BatchBound
            if node.op != "constant":
                made[node] = LOWERINGS[node.op](writer, node, *(made[x] for x in node.inputs))
            elif np.array_equal(node.attrs["value"], twin.attrs["value"], equal_nan=True):
                made[node] = writer.constant(node.attrs["value"])
            else:
                raise BatchBound
        except BatchBound:
            raise UserError(
                f"The model cannot be exported with a free batch size: {node.layer or 'it'} "
                "computes with the batch's size or order. Treat every example alike."
            ) from None

    def declared(name: str, node: Node) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *node.shape[1:]])

    outputs: dict[str, Node] = translation.outputs(graph.outputs)
    writer.nodes += [helper.make_node("Identity", [made[x]], [name]) for name, x in outputs.items()]
    model = helper.make_model_gen_version(
        helper.make_graph(
            writer.nodes,
            "ropeway",
            [declared(INPUT, graph.fed[0])],
            [declared(*pair) for pair in outputs.items()],
            writer.constants,
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="ropeway",
    )
    helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    return model.SerializeToString()


def runner(content: bytes) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, {INPUT: inputs}), strict=True))


def _translated(forward: Forward, shape: tuple[int, ...]) -> Translation:
    """The weights are constants in it, so what is computed from them alone is folded."""
    signature = Signature((), (), jax.ShapeDtypeStruct(shape, np.float32))
    return Translation(lambda *args: ((), forward(args[2])), signature, 1, "ONNX")
