"""Runs a PyTorch module in PyTorch itself, for what it computes and for how it does that."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ropeway.models.pytorch.adapter import Adapter, Inputs
from ropeway.models.pytorch.exporting import arrays_of, as_array

_RANDOM = {"bernoulli", "bernoulli_", "rand", "rand_like", "randn", "randn_like"}


class Results(NamedTuple):
    """What a module gives for one batch. Arrays have their names in PyTorch."""

    evaluation: list[np.ndarray]
    training: list[np.ndarray]
    gradients: dict[str, np.ndarray]  # of the sum of the training outputs times their `weighting`
    state: dict[str, np.ndarray]  # after the training pass


class _Watcher(TorchDispatchMode):
    """Hashes each operator and its arguments. Every random draw gives 1, so nothing is dropped."""

    def __init__(self, known: list[torch.Tensor]) -> None:
        super().__init__()
        self.digest, self._numbers = hashlib.sha256(), WeakIdKeyDictionary()
        self._count = 0
        self._number(known)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = tree_map_only(torch.Tensor, self._name, (args, kwargs))
        self.digest.update(f"{op}{named}".encode())
        result = op(*args, **kwargs or {})
        if (name := op.overloadpacket.__name__) in _RANDOM:
            result.fill_(1)
        elif name in ("uniform_", "normal_"):  # which shift and scale their draw
            first, second = args[1] if args[1:] else 0, args[2] if args[2:] else 1
            result.fill_(second if name == "uniform_" else first + second)
        self._number(tree_leaves(result))
        return result

    def _number(self, values: list[Any]) -> None:
        for x in (x for x in values if isinstance(x, torch.Tensor)):
            self._numbers[x] = self._count = self._count + 1

    def _name(self, x: torch.Tensor) -> object:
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
        names = tree_map_only(torch.Tensor, watcher._name, [outputs, dict(state)])
    watcher.digest.update(f"{names}{[(k, type(x)) for k, x in adapter.named_modules()]}".encode())
    return watcher.digest.hexdigest()


def outputs(adapter: Adapter, inputs: Inputs, *, training: bool) -> list[torch.Tensor]:
    """Returns the module's outputs with nothing dropped, in the order in which JAX lists them."""
    tensors = inputs.tensors()
    with _Watcher([*tensors, *adapter.state_dict(keep_vars=True).values()]):
        return _leaves(adapter.train(training)(*tensors))


def results(adapter: Adapter, inputs: Inputs, state: dict[str, np.ndarray]) -> Results:
    """Returns what the module computes from this state, with nothing dropped."""
    module = adapter.module
    module.load_state_dict({name: torch.tensor(x) for name, x in state.items()}, strict=False)
    evaluation = [*map(as_array, outputs(adapter, inputs, training=False))]
    training = outputs(adapter, inputs, training=True)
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


def weighting(shape: Any) -> np.ndarray:
    """Returns fixed factors for an output, with which its sum tests every entry's gradient."""
    return np.random.RandomState(0).standard_normal(tuple(shape)).astype(np.float32)


def _leaves(output: Any) -> list[torch.Tensor]:
    items = [x for _, x in sorted(output.items())] if isinstance(output, dict) else output
    return [leaf for x in items for leaf in _leaves(x)] if isinstance(items, list) else [output]
