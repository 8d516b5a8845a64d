"""Calls a PyTorch module with inputs as Ropeway holds them, and gives its outputs back alike."""

import inspect
import itertools
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ropeway.errors import UserError, shape_text

PREFIX = "module"  # of every name inside an adapter
_MOST_CHANNELS = 4  # of an image that is stored with its channels last


class Tokens(NamedTuple):
    """The input that is a text, and the special tokens in it."""

    name: str
    padding_id: int
    separator_id: int | None


@dataclass(frozen=True)
class Inputs:
    """A preprocessed batch by name, and what is known of its arrays."""

    arrays: Mapping[str, np.ndarray]
    is_dict: bool = False
    text: Tokens | None = None
    has_two_classes: bool = False  # whether the task wants two logits

    def first(self, rows: int) -> "Inputs":
        return replace(self, arrays={name: x[:rows] for name, x in self.arrays.items()})

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(torch.tensor(np.ascontiguousarray(x)) for x in self.arrays.values())


class Adapter(torch.nn.Module):
    """A module between Ropeway's layout and its own. All that it does becomes part of the graph."""

    def __init__(
        self, module: torch.nn.Module, inputs: Inputs, orders: Mapping[str, tuple[int, ...]]
    ) -> None:
        super().__init__()
        self.module = module
        self.orders = orders  # for each input, its axes in the order that the module wants
        self.is_dict = inputs.is_dict
        self.text = inputs.text
        self.has_two_classes = inputs.has_two_classes
        self.resting = _resting(module)
        self.takes = inspect.signature(module.forward).parameters.keys()

    @classmethod
    def fitted_to(cls, module: torch.nn.Module, inputs: Inputs, name: str) -> "Adapter":
        """Returns the adapter with the likeliest layout in which the module takes the inputs."""
        failures, modes = [], {x: x.training for x in module.modules()}
        for orders in itertools.product(*(_orders(x.shape) for x in inputs.arrays.values())):
            adapter = cls(module, inputs, dict(zip(inputs.arrays, orders, strict=True)))
            try:
                with torch.random.fork_rng([]):
                    adapter.eval()(*inputs.tensors())
                return adapter
            except UserError:
                raise
            except Exception as error:  # whatever a wrong shape causes
                failures.append((adapter, error))
            finally:
                for layer, mode in modes.items():
                    layer.training = mode
        adapter, cause = failures[0]
        given = ", ".join(adapter.described(inputs).values())
        raise UserError(
            f"{name} cannot read inputs of {given}: {first_line(cause)}{place_of(cause, module)}. "
            "Change the model's settings, or dataset.image_size or dataset.channels."
        ) from cause

    def described(self, inputs: Inputs) -> dict[str, str]:
        """Returns the shape in which the module gets each input."""
        return {
            name: shape_text(("batch", *(x.shape[axis] for axis in self.orders[name][1:])))
            for name, x in inputs.arrays.items()
        }

    def train(self, mode: bool = True) -> "Adapter":
        super().train(mode)
        for path in self.resting:
            self.module.get_submodule(path).eval()
        return self

    def forward(self, *arrays: torch.Tensor) -> Any:
        output = _as_ours(self._output(arrays))
        is_one_number = isinstance(output, torch.Tensor) and output.shape[1:] in ((), (1,))
        if self.has_two_classes and is_one_number:
            logit = output.reshape(-1, 1)  # beside a 0, its softmax is its sigmoid
            return torch.cat([logit * 0, logit], 1)
        return output

    def _output(self, arrays: tuple[torch.Tensor, ...]) -> Any:
        named = {}
        for (name, order), x in zip(self.orders.items(), arrays, strict=True):
            x = x[..., 0] if len(order) < x.ndim else x
            if order != tuple(sorted(order)):  # `contiguous` would leave one channel ambiguous
                x = x.permute(order).clone(memory_format=torch.contiguous_format)
            named[name] = x.long() if x.dtype == torch.int32 else x
        if self.text and len(named) == 1 and {"input_ids", "attention_mask"} <= self.takes:
            return self.module(**self._as_for_transformers(*named.values()))
        if self.is_dict and named.keys() <= self.takes:
            return self.module(**named)
        return self.module(named) if self.is_dict else self.module(*named.values())

    def _as_for_transformers(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        assert self.text
        is_real = (ids != self.text.padding_id) | (torch.arange(ids.shape[1]) == 0)
        named = {"input_ids": ids, "attention_mask": is_real.long()}
        segments = getattr(getattr(self.module, "config", None), "type_vocab_size", 0)
        if self.text.separator_id is not None and "token_type_ids" in self.takes and segments > 1:
            ends = (ids == self.text.separator_id).long()
            named["token_type_ids"] = ((ends.cumsum(1) > ends) & is_real).long()
        return named


def _resting(module: torch.nn.Module, prefix: str = "") -> list[str]:
    """Returns the parts that a constructor has frozen and put into evaluation mode, to stay so."""
    found: list[str] = []
    for name, part in module.named_children() if module.training else ():
        is_frozen = not any(x.requires_grad for x in part.parameters())
        has_statistics = hasattr(part, "running_mean")
        stays = not part.training and (is_frozen or has_statistics)
        found += [prefix + name] if stays else _resting(part, f"{prefix}{name}.")
    return found


def _orders(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Returns the orders of axes that a module may expect. A last axis of 1 may be left out."""
    same = tuple(range(len(shape)))
    if len(shape) < 3:
        return [same]
    first = 0, same[-1], *same[1:-1]
    is_image = len(shape) > 3 and shape[-1] <= _MOST_CHANNELS
    without = [same[:-1], (0, 2, 1)] if len(shape) == 4 and shape[-1] == 1 else []
    return [first, *without, same] if is_image else [same, first]


def _as_ours(output: Any) -> Any:
    """Returns a classifier's logits, or else all tensors. Images get their channels last."""
    if isinstance(output, torch.Tensor):
        return output.permute(0, 2, 3, 1) if output.ndim == 4 else output
    output = output._asdict() if hasattr(output, "_asdict") else output
    if isinstance(output, Mapping):
        tensors = {str(k): x for k, x in output.items() if isinstance(x, torch.Tensor)}
        if main := {"logits", "out"} & tensors.keys():  # of transformers, and of torchvision
            return _as_ours(tensors[min(main)])
        return {name: _as_ours(x) for name, x in tensors.items()}
    if not isinstance(output, list | tuple):
        raise UserError(f"The model returns a {type(output).__name__}. Return tensors.")
    return [_as_ours(x) for x in output if x is not None]


def first_line(error: BaseException) -> str:
    """Returns the start of an error's message, which PyTorch may follow with pages of advice."""
    return (str(error).strip().partition("\n")[0] or type(error).__name__)[:300].rstrip(".")


def place_of(error: BaseException, module: torch.nn.Module) -> str:
    """Returns a phrase that names the innermost layer in which an error arose, and the line."""
    paths, found = {id(x): path for path, x in module.named_modules()}, ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        layer, code = frame.f_locals.get("self"), frame.f_code
        if id(layer) in paths and not code.co_filename.endswith("module.py"):
            name = f"the layer {paths[id(layer)]}" if paths[id(layer)] else type(layer).__name__
            found = f", in {name} ({Path(code.co_filename).name}:{line})"
    return found
