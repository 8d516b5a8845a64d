"""Runs a PyTorch module in PyTorch itself, for what it computes and for how it does that."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from ropeway.models.protocols import Arrays
from ropeway.models.pytorch.adapter import Adapter, Inputs
from ropeway.models.pytorch.exporting import arrays_of, as_array
from ropeway.models.pytorch.internals import TorchDispatchMode, tensors_in, tree_map_only

_RANDOM = {"bernoulli", "bernoulli_", "rand", "rand_like", "randn", "randn_like"}
FEW_ROWS = 2  # of a batch, which show what a module does
_SHORTEST_TEXT = 8  # tokens, below which trimming is not tried


class Results(NamedTuple):
    """What a module gives for one batch. Arrays have their names in PyTorch."""

    evaluation: list[np.ndarray]
    training: list[np.ndarray]
    gradients: Arrays  # of the sum of the training outputs times their `weighting`
    state: Arrays  # after the training pass


class _Watcher(TorchDispatchMode):
    """Hashes each operator and its arguments. Every random draw gives 1, so nothing is dropped."""

    def __init__(self, known: list[torch.Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._numbers = WeakIdKeyDictionary()  # of the tensors, in the order of their making
        self._count = 0
        self._number(known)

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        named = tree_map_only(torch.Tensor, self.name, (args, kwargs))
        self.digest.update(f"{op}{named}".encode())
        result = op(*args, **kwargs or {})
        if (name := op.overloadpacket.__name__) in _RANDOM:
            result.fill_(1)
        elif name in ("uniform_", "normal_"):  # which shift and scale their draw
            first, second = args[1] if args[1:] else 0, args[2] if args[2:] else 1
            result.fill_(second if name == "uniform_" else first + second)
        self._number(result)
        return result

    def _number(self, values: object) -> None:
        for x in tensors_in(values):
            self._count += 1
            self._numbers[x] = self._count

    def name(self, x: torch.Tensor) -> object:
        """Returns where a tensor comes from, or a constant's values."""
        found = self._numbers.get(x) or hashlib.sha256(as_array(x).tobytes()).hexdigest()
        return found, x.shape, x.dtype, x.requires_grad


def fingerprint(adapter: Adapter, inputs: Inputs) -> str:
    """Returns a hash of all that a module does in training and in evaluation, but for its weights.

    It changes with any edit or setting that changes the graph, wherever the code is.
    """
    tensors, state = inputs.tensors(), adapter.state_dict(keep_vars=True)
    with _Watcher([*tensors, *state.values()]) as watcher:
        outputs = [adapter.train(mode)(*tensors) for mode in (True, False)]
        names = tree_map_only(torch.Tensor, watcher.name, [outputs, dict(state)])
    watcher.digest.update(f"{names}{[(k, type(x)) for k, x in adapter.named_modules()]}".encode())
    return watcher.digest.hexdigest()


def _outputs(adapter: Adapter, inputs: Inputs, *, training: bool) -> list[torch.Tensor]:
    """Returns the module's outputs with nothing dropped, in the order in which JAX lists them."""
    tensors = inputs.tensors()
    with _Watcher([*tensors, *adapter.state_dict(keep_vars=True).values()]):
        return jax.tree.leaves(adapter.train(training)(*tensors))


def results(adapter: Adapter, inputs: Inputs, state: Arrays) -> Results:
    """Returns what the module computes from this state, with nothing dropped."""
    module = adapter.module
    module.load_state_dict({name: torch.tensor(x) for name, x in state.items()}, strict=False)
    evaluation = [*map(as_array, _outputs(adapter, inputs, training=False))]
    training = _outputs(adapter, inputs, training=True)
    total: Any = sum((x * torch.tensor(weighting(x.shape))).sum() for x in training)
    module.zero_grad()
    if total.requires_grad:
        total.backward()
    gradients = {
        name: as_array(torch.zeros_like(x) if x.grad is None else x.grad.to_dense())
        for name, x in module.named_parameters()
        if x.requires_grad
    }
    return Results(evaluation, [*map(as_array, training)], gradients, arrays_of(module))


def weighting(shape: Sequence[int]) -> np.ndarray:
    """Returns fixed factors for an output, with which its sum tests every entry's gradient."""
    return np.random.RandomState(0).standard_normal(tuple(shape)).astype(np.float32)


def without_padding(adapter: Adapter, inputs: Inputs) -> Inputs | None:
    """Returns inputs with a shorter text, if padding at its end makes no difference."""
    text = inputs.text
    if not text or inputs.arrays[text.name].shape[1] < _SHORTEST_TEXT:
        return None
    ids = inputs.arrays[text.name].copy()
    length = ids.shape[1] // 2
    ids[:, length:] = text.padding_id
    ids[0, length // 2 :] = text.padding_id  # so that the shorter batch has padding too
    padded = replace(inputs, arrays={**inputs.arrays, text.name: ids})
    cut = replace(inputs, arrays={**inputs.arrays, text.name: ids[:, :length]})
    try:
        is_same = _agree(adapter, padded.first(FEW_ROWS), cut.first(FEW_ROWS))
    except (RuntimeError, ValueError, IndexError, AssertionError):  # it reads only one length
        return None
    return cut if is_same else None


def _agree(adapter: Adapter, one: Inputs, other: Inputs) -> bool:
    """Returns whether two batches give the same outputs, in training and in evaluation."""
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    for training in True, False:
        found, expected = (_outputs(adapter, x, training=training) for x in (one, other))
        pairs += zip(found, expected, strict=True)
    return all(x.shape == y.shape and (x - y).norm() <= 1e-4 * y.norm() for x, y in pairs)
