"""Keeping activations and kernels in the layout of the whole operators, NCHW and OIHW.

A model computes in NHWC, so each whole operator stands between two transposes. The transpose after
an operator is moved down the graph until it meets the transpose before the next operator, and the
two cancel. A kernel's transposes cancel once the device stores the kernel transposed.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ropeway.devices.graph.builder import Builder
from ropeway.devices.graph.ir import ELEMENTWISE, MEAN, Graph, Node, Shape, StoredArray

_ALONG_AN_AXIS = ("concat", "cumsum")
_BY_AXIS = ("start", "stop", "step")  # attributes with an entry for each axis


def in_one_layout(graph: Graph) -> Graph:
    """Returns the same step with few transposes.

    The attribute `holds` of each state input says how its array is transposed on the device.
    """
    builder, orders = _LateTransposes(), _state_orders(graph)
    stored, inputs = [], {}
    for position, node in enumerate(graph.state):
        order = orders.get(node.shape, tuple(range(len(node.shape))))
        held = StoredArray(node.layer, position, _permuted(node.shape, order), order)
        stored.append(replace(node, shape=held.shape, attrs={"holds": (held,)}))
        inputs[node] = builder.transposed(stored[-1], _inverse(order))
    made = graph.walk(inputs, builder.copy)
    updates = {
        position: builder.transposed(made[node], stored[position].holds[0].permutation)
        for position, node in graph.updates.items()
    }
    return builder.finished_copy(graph, made, stored, updates)


def _state_orders(graph: Graph) -> dict[Shape, Shape]:
    """Returns the permutation in which the device stores the state's arrays of each shape.

    It goes by shape, so that a kernel's momentum and moving average are stored like the kernel.
    """
    state = set(graph.state)
    orders: dict[Shape, Shape] = {}
    for node in graph.nodes:
        if node.op == "transpose" and len(node.shape) > 2:
            (source,) = node.inputs
            if (source.inputs[0] if source.op == "cast" else source) in state:
                orders.setdefault(source.shape, node.attrs["permutation"])
    return orders


class _LateTransposes(Builder):
    """A builder that turns op(transpose(x)) into transpose(op(x)) wherever it can."""

    def add(self, op: str, inputs: Iterable[Node], shape: Shape, dtype: str, **attrs: Any) -> Node:
        operands = tuple(inputs)
        order = None if op == "transpose" else _common_order(operands)
        moved = order and self._moved(op, operands, shape, dtype, attrs, order)
        return moved or super().add(op, operands, shape, dtype, **attrs)

    def add_several(self, op: str, inputs: Sequence[Node], **attrs: Any) -> list[Node]:
        if op == MEAN:
            orders = [_common_order([x]) or tuple(range(len(x.shape))) for x in inputs]
        elif op == "split" and (order := _common_order(inputs)):
            orders, axis = [order] * len(attrs["sizes"]), order[attrs["axis"]]
            attrs = attrs | {"axis": axis}
        else:
            return super().add_several(op, inputs, **attrs)
        operands = [self.transposed(x, _inverse(p)) for x, p in zip(inputs, orders, strict=False)]
        results = zip(attrs["results"], orders, strict=True)
        attrs["results"] = tuple((_permuted(s, _inverse(p)), kind) for (s, kind), p in results)
        return list(map(self.transposed, super().add_several(op, operands, **attrs), orders))

    def _moved(
        self,
        op: str,
        operands: Sequence[Node],
        shape: Shape,
        dtype: str,
        attrs: dict[str, Any],
        order: Shape,
    ) -> Node | None:
        """Applies the operator to the untransposed operands, and transposes the result.

        It returns None for an operator that a transpose cannot pass.
        """
        back = _inverse(order)
        if op in (*ELEMENTWISE, "broadcast"):
            changes, after = {}, order
        elif op in _ALONG_AN_AXIS:
            changes, after = {"axis": order[attrs["axis"]]}, order
        elif op == "slice":
            changes, after = {key: _permuted(attrs[key], back) for key in _BY_AXIS}, order
        elif op in ("reverse", "reduce_sum", "reduce_max"):
            changes = {"axes": tuple(sorted(order[axis] for axis in attrs["axes"]))}
            kept = [axis for axis in order if axis not in changes["axes"]]
            after = order if op == "reverse" else _ranks(kept)
        elif op == "reshape" and (new := _order_after_reshape(operands[0].shape, shape, order)):
            changes, after = {}, new
        else:
            return None
        back_after = _inverse(after)
        before = [self.transposed(x, back) if x.shape else x for x in operands]
        # This class's own `add` would see the new transposes, and move the operator back.
        result = super().add(op, before, _permuted(shape, back_after), dtype, **attrs | changes)
        return self.transposed(result, after)


def _common_order(operands: Sequence[Node]) -> Shape | None:
    """Returns a largest operand's permutation, if transposing the others back costs little."""
    largest = max(x.size for x in operands)
    large = [x for x in operands if x.size == largest]
    order = next((x.attrs["permutation"] for x in large if x.op == "transpose"), None)
    cheap = "transpose", "broadcast", "constant", "input"
    is_cheap = all(x.op in cheap or max(x.shape, default=1) == x.size for x in large)
    return order if is_cheap and len(order or ()) > 2 else None


def _order_after_reshape(old: Shape, new: Shape, order: Shape) -> Shape | None:
    """Returns the permutation that results from moving a transpose past a reshape.

    It returns None if the reshape merges axes that were not neighbours before the transpose.
    """
    wide = [axis for axis in range(len(old)) if old[axis] > 1]
    ranks = dict(zip(wide, _ranks([order[axis] for axis in wide]), strict=True))
    starts = {math.prod(new[:axis]) for axis in range(len(new))}
    first_ranks, previous = {}, None  # for each group of merged axes, by the size before it
    for axis in wide:
        if (start := math.prod(old[:axis])) in starts:
            first_ranks[start] = ranks[axis]
        elif previous is None or ranks[axis] != ranks[previous] + 1:
            return None
        previous = axis

    def place(axis: int) -> tuple[int, int]:
        """Sorts an axis of size 1 right after its predecessor, where `jnp.repeat` needs it."""
        start = max(math.prod(new[:axis]) - (new[axis] == 1), 1)
        return first_ranks[max(x for x in first_ranks if x <= start)], axis

    return _inverse(sorted(range(len(new)), key=place)) if 0 not in old else None


def _permuted(values: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in order)


def _inverse(order: Sequence[int]) -> Shape:
    return tuple(np.argsort(order).tolist())


def _ranks(values: Sequence[int]) -> Shape:
    """Returns each value's index in sorted order."""
    return _inverse(_inverse(values))
