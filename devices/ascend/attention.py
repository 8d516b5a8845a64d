"""Attention in MindSpore: from matrix products anywhere, and as one fused kernel on a card."""

from collections.abc import Sequence

from ropeway.devices.ascend.source import Calls, Lowering, Name, primitive
from ropeway.devices.graph.attention import HIDDEN
from ropeway.devices.graph.ir import Node

_HALF = "float16", "bfloat16"
_MOST_HEADS, _LARGEST_HEAD, _LARGEST_BATCH = 256, 512, 2000  # the fused kernel's limits
_MASK_SIDE = 2048  # the kernel takes a mask of this size for causal attention of any length
_DENSE, _CAUSAL = 0, 2  # the kernel's sparse modes
_UNLIMITED = 2**31 - 1  # tokens that a position may look back or ahead


class _Stacks:
    """One attention's matrices in float32, stacked by example and key head.

    The query heads that share a key head are concatenated, as more rows of one matrix.
    """

    def __init__(self, call: Calls, node: Node, *operands: Name) -> None:
        query, key, value, *mask = operands
        self.call, (self.like_query, self.like_key, *_) = call, _operands_of(node)
        batch, length, _, size = self.like_query.shape
        self.scale = call.tensor(size**-0.5, "float32")
        self.query = call("ops.mul", self.stacked(query, self.like_query), self.scale)
        self.key, self.value = (self.stacked(x, self.like_key) for x in (key, value))
        scores = self.product(self.query, self.key, transpose_b=True)
        if node.attrs["causal"]:
            later = f"ms.Tensor(np.triu(np.full(({length}, {length}), {HIDDEN}, 'float32'), 1))"
            by_head = call("ops.reshape", scores, (-1, length, length))
            masked = call("ops.add", by_head, call.define("later", later))
            scores = call("ops.reshape", masked, (self._stack, -1, length))
        for visible in mask:
            unseen = call.cast(call("ops.logical_not", visible), "float32")
            by_example = call("ops.reshape", scores, (batch, -1, length, length))
            masked = call(
                "ops.add", by_example, call("ops.mul", unseen, call.tensor(HIDDEN, "float32"))
            )
            scores = call("ops.reshape", masked, (self._stack, -1, length))
        self.weights = call("ops.softmax", scores, -1)

    @property
    def _stack(self) -> int:
        return self.like_key.shape[0] * self.like_key.shape[2]

    def stacked(self, x: Name, like: Node) -> Name:
        x = x if like.dtype == "float32" else self.call.cast(x, "float32")
        by_head = self.call("ops.transpose", x, (0, 2, 1, 3))
        return self.call("ops.reshape", by_head, (self._stack, -1, like.shape[3]))

    def unstacked(self, x: Name, like: Node) -> Name:
        batch, length, heads, size = like.shape
        by_head = self.call("ops.reshape", x, (batch, heads, length, size))
        x = self.call("ops.transpose", by_head, (0, 2, 1, 3))
        return x if like.dtype == "float32" else self.call.cast(x, like.dtype)

    def product(
        self, a: Name, b: Name, transpose_a: bool = False, transpose_b: bool = False
    ) -> Name:
        return self.call(primitive("ops.BatchMatMul", transpose_a, transpose_b), a, b)


def _operands_of(node: Node) -> Sequence[Node]:
    """Returns the query, the key, the value and any mask, of attention or of its gradient."""
    return node.inputs[node.op == "attention_grad" :]


def _attention(call: Calls, node: Node, *operands: Name) -> Name:
    stacks = _Stacks(call, node, *operands)
    return stacks.unstacked(stacks.product(stacks.weights, stacks.value), stacks.like_query)


def _attention_grad(call: Calls, node: Node, dy: Name, *operands: Name) -> list[Name]:
    stacks = _Stacks(call, node, *operands)  # `Calls` reuses the forward pass's results
    dy = stacks.stacked(dy, stacks.like_query)
    weighted = call("ops.mul", stacks.product(dy, stacks.value, transpose_b=True), stacks.weights)
    correction = call("ops.mul", stacks.weights, call("mint.sum", weighted, -1, True))
    d_scores = call("ops.sub", weighted, correction)
    return [
        stacks.unstacked(
            call("ops.mul", stacks.product(d_scores, stacks.key), stacks.scale), stacks.like_query
        ),
        stacks.unstacked(stacks.product(d_scores, stacks.query, transpose_a=True), stacks.like_key),
        stacks.unstacked(stacks.product(stacks.weights, dy, transpose_a=True), stacks.like_key),
    ]


def _fits_the_kernel(node: Node) -> bool:
    batch, _, heads, size = (query := _operands_of(node)[0]).shape
    is_small = batch <= _LARGEST_BATCH and heads <= _MOST_HEADS and size <= _LARGEST_HEAD
    has_two_masks = node.attrs["causal"] and len(_operands_of(node)) > 3
    return query.dtype in _HALF and size % 16 == 0 and is_small and not has_two_masks


def _kernel(kind: str, node: Node) -> str:
    *_, heads, size = _operands_of(node)[0].shape
    ahead, mode = (0, _CAUSAL) if node.attrs["causal"] else (_UNLIMITED, _DENSE)
    return primitive(f"aclnn.{kind}", heads, 1.0, size**-0.5, _UNLIMITED, ahead, 0, "BSND", mode)


def _masks(call: Calls, node: Node, operands: Sequence[Name]) -> tuple[Name | None, ...]:
    """Returns the kernel's shift, dropout and padding masks, all None, and what it is to hide."""
    if len(operands) > 3:
        return None, None, None, call("ops.logical_not", operands[3])
    hidden = f"ms.Tensor(np.triu(np.ones(({_MASK_SIDE}, {_MASK_SIDE}), 'uint8'), 1))"
    return None, None, None, call.define("hidden", hidden) if node.attrs["causal"] else None


def _fused_results(call: Calls, node: Node, *operands: Name) -> Name:
    """Calls the fused kernel: it gives the softmax's maxima and sums, a spare, and the output."""
    return call(_kernel("FlashAttentionScore", node), *operands[:3], *_masks(call, node, operands))


def _fused(call: Calls, node: Node, *operands: Name) -> Name:
    if not _fits_the_kernel(node):
        return _attention(call, node, *operands)
    return _fused_results(call, node, *operands).item(3)


def _fused_grad(call: Calls, node: Node, dy: Name, *operands: Name) -> list[Name]:
    if not _fits_the_kernel(node):
        return _attention_grad(call, node, dy, *operands)
    saved = _fused_results(call, node, *operands).items(0, 1, 2, 3)
    masks = _masks(call, node, operands)
    results = call(_kernel("FlashAttentionScoreGrad", node), *operands[:3], dy, *masks, *saved)
    return results.items(0, 1, 2)


FROM_PRODUCTS: dict[str, Lowering] = {"attention": _attention, "attention_grad": _attention_grad}
FUSED: dict[str, Lowering] = {"attention": _fused, "attention_grad": _fused_grad}
