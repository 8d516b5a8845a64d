"""Turns a PyTorch module into a `Graph` with `torch.export`, or says why it cannot be done."""

import contextlib
import io
import logging
import math
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from ropeway.errors import UserError
from ropeway.models.protocols import Arrays
from ropeway.models.pytorch import internals
from ropeway.models.pytorch.adapter import PREFIX, Adapter, Inputs, first_line, place_of
from ropeway.models.pytorch.graph import Constant, Dtype, Graph, Node, Pass, Stored, names_in
from ropeway.models.pytorch.layers import TRAINING_NORM, layers_of, owner_of
from ropeway.models.pytorch.operators import OPERATORS, RANDOM_OPERATORS

_KNOWN = {*OPERATORS, *RANDOM_OPERATORS, TRAINING_NORM}
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
_COUNTER = "num_batches_tracked"
_TRACED_ROWS = 2
_USE_WHERE = "Compute both ways, and choose with torch.where."


@torch.library.custom_op("ropeway::stop_gradient", mutates_args=())
def _stop_gradient(x: torch.Tensor) -> torch.Tensor:
    """Stands for `detach`, which PyTorch would leave out of a graph."""
    return x.clone()


_stop_gradient.register_fake(torch.empty_like)


def arrays_of(module: torch.nn.Module) -> Arrays:
    """Returns a module's state dict, with each tied array once."""
    return {name: as_array(x) for name, x in _own_tensors(module).items()}


def as_array(x: torch.Tensor) -> np.ndarray:
    """Returns a copy of a tensor, in a type that every device holds."""
    return np.array(x.detach().to(getattr(torch, _dtype_name(x.dtype))).numpy())


def export(adapter: Adapter, inputs: Inputs, name: str, *, any_length: bool) -> Graph:
    """Returns the graph of a module, for any batch size and perhaps for any length of text."""
    # The batch's axis is free in each input, and perhaps a text's length.
    text = inputs.text.name if any_length and inputs.text else None
    free_axes = [2 if input_name == text else 1 for input_name in inputs.arrays]
    programs = [_program(adapter.train(x), inputs, name, free_axes) for x in (True, False)]
    if not all(_is_flexible(program, free_axes) for program in programs):
        if any_length:
            return export(adapter, inputs, name, any_length=False)
        raise UserError(
            f"{name} computes differently for each batch size, as with a loop over the examples. "
            "Work on the whole batch at once."
        )
    module, constants = adapter.module, dict[str, Constant]()
    train, evaluation = (_Translator(x, adapter, name, constants).translated() for x in programs)
    nodes = [*train.nodes, *evaluation.nodes]
    used = {name for node in nodes for name in node.reads}
    used |= {*names_in([train.output, evaluation.output])}
    arrays = {name: _stored(x) for name, x in _own_tensors(module).items()}
    paths = {path for node in nodes for path, _ in node.calls}
    paths |= {name.rpartition(".")[0] for name in arrays}
    kinds = {
        path: type(x).__name__
        for path, x in module.named_modules(remove_duplicate=False)
        if path and any(f"{other}.".startswith(f"{path}.") for other in paths)
    }
    graph = Graph(
        train=train,
        eval=evaluation,
        inputs=adapter.described(inputs),
        arrays=arrays,
        constants={name: x for name, x in constants.items() if name in used},
        kinds=kinds,
        ties={name: first for name, first in _ties(module).items() if first in arrays},
        counters=tuple(name for name in module.state_dict() if name.endswith(_COUNTER)),
        ignores_padding=any_length,
    )
    for node in (x for x in train.nodes if x.op == TRAINING_NORM):
        if owner_of(node) not in layers_of(graph):
            raise UserError(
                f"{name} has a batch norm{node.place} whose arrays are changed or shared before "
                "it reads them. Use a plain nn.BatchNorm there."
            )
    return graph


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keeps the libraries' advice, progress bars and partial graphs off the terminal."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _program(adapter: Adapter, inputs: Inputs, name: str, free_axes: list[int]) -> ExportedProgram:
    """Exports the module without mutation, and with other operators decomposed into the table's."""
    tensors = inputs.first(_TRACED_ROWS).tensors()
    shapes = tuple(dict.fromkeys(range(count), torch.export.Dim.AUTO) for count in free_axes)
    table = torch.export.default_decompositions().materialize()
    table = {op: x for op, x in table.items() if _name_of(op) not in _KNOWN}
    try:
        with quietly(), internals.without_validation():
            program = torch.export.export(adapter, tensors, dynamic_shapes=(shapes,))
            _detach_after_no_grad(program.graph_module)
            table[torch.ops.aten.detach.default] = torch.ops.ropeway.stop_gradient.default
            return program.run_decompositions(table)
    except internals.GuardOnDataDependentSymNode as error:
        place = place_of(error, adapter.module)
        raise UserError(
            f"{name} branches on a tensor's values{place}, and a step is compiled once for all "
            f"batches. {_USE_WHERE}"
        ) from error
    except Exception as error:  # torch.export has dozens of kinds
        raise UserError(
            f"{name} cannot be exported{place_of(error, adapter.module)}: {first_line(error)}. "
            "Its forward must use only PyTorch's operators."
        ) from error


def _detach_after_no_grad(traced: torch.fx.GraphModule) -> None:
    """Marks what `torch.no_grad()` computes, as decomposing would forget it."""
    for node in traced.graph.nodes:
        if str(node.target) == "wrap_with_set_grad_enabled" and not node.args[0]:
            for result in [x for x in node.users if isinstance(x.meta.get("val"), torch.Tensor)]:
                with traced.graph.inserting_after(result):
                    detached = traced.graph.call_function(torch.ops.aten.detach.default, (result,))
                detached.meta |= result.meta
                result.replace_all_uses_with(detached, lambda user, own=detached: user is not own)
    traced.recompile()


def _inputs_of(program: ExportedProgram) -> list[torch.fx.Node]:
    return [x for x in program.graph.nodes if x.name in program.graph_signature.user_inputs]


def _is_flexible(program: ExportedProgram, free_axes: list[int]) -> bool:
    """Returns whether no branch or loop has fixed a free size, or has set it a minimum."""
    pairs = zip(_inputs_of(program), free_axes, strict=True)
    sizes = [size for node, count in pairs for size in node.meta["val"].shape[:count]]
    if any(isinstance(size, int) for size in sizes):
        return False
    ranges = [program.range_constraints.get(internals.expression_of(size)) for size in sizes]
    return all(x and x.lower <= 2 for x in ranges)


class _Translator:
    """Turns one exported program into a `Pass`, and adds its constants to those given."""

    def __init__(
        self, program: ExportedProgram, adapter: Adapter, name: str, constants: dict[str, Constant]
    ) -> None:
        self._program = program
        self._model = name
        self._stored = adapter.module.state_dict().keys()
        self._paths = {path for path, _ in adapter.module.named_modules(remove_duplicate=False)}
        inputs, ties = _inputs_of(program), _ties(adapter.module)
        self._batch = {internals.expression_of(x.meta["val"].shape[0]) for x in inputs}
        # The graph's name for each of the program's inputs, arrays and constants.
        self._names = {x.name: f"<{name}>" for x, name in zip(inputs, adapter.orders, strict=True)}
        for spec in (x for x in program.graph_signature.input_specs if x.target):
            target = _unprefixed(spec.target)
            if target in self._stored:
                self._names[spec.arg.name] = ties.get(target, target)
            else:
                value = Constant.of(as_array(program.constants[spec.target]))
                name = next((k for k, x in constants.items() if x == value), f"#{len(constants)}")
                constants[name], self._names[spec.arg.name] = value, name

    def translated(self) -> Pass:
        outputs, updates = self._results()
        needed = {*outputs, *updates.values()}
        for node in reversed(self._program.graph.nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        called = (x for x in self._program.graph.nodes if x in needed and x.op == "call_function")
        output = self._program.call_spec.out_spec.unflatten(self._value(outputs))
        changed = {name: self._value(x) for name, x in updates.items()}
        return Pass(nodes=[*map(self._node, called)], output=output, updates=changed)

    def _results(self) -> tuple[list[torch.fx.Node], dict[str, torch.fx.Node]]:
        """Returns the outputs, and the new value of each buffer that no layer updates itself."""
        results = self._program.graph.output_node().args[0]
        outputs, updates = [], {}
        for spec, result in zip(self._program.graph_signature.output_specs, results, strict=True):
            target, kind = _unprefixed(spec.target or ""), spec.kind.name
            if kind == "USER_OUTPUT":
                outputs.append(result)
            elif (
                kind == "USER_INPUT_MUTATION" or _is_of_a_norm(result) or target.endswith(_COUNTER)
            ):
                continue
            elif kind == "BUFFER_MUTATION" and target in self._stored:
                updates[target] = result
            else:
                raise UserError(
                    f"{self._model} changes {target} while it computes, and only the buffers of a "
                    "state dict are kept from step to step. Register it as one."
                )
        return outputs, updates

    def _node(self, node: torch.fx.Node) -> Node:
        op, args, kwargs = _name_of(node.target), [*node.args], dict(node.kwargs)
        if schema := internals.schema_of(node.target):
            rest = (x for x in schema.arguments[len(args) :] if not x.kwarg_only)
            args += [kwargs.pop(x.name, x.default_value) for x in rest]
        if op.startswith("squeeze."):  # a batch of one example keeps its axis
            shape = args[0].meta["val"].shape
            args[1] = [x for x in np.ravel(args[1]).tolist() if shape and type(shape[x]) is int]
        stack = node.meta.get("nn_module_stack", {}).items()
        calls = [(_unprefixed(path), int(key.partition("@")[2] or 0)) for key, (path, _) in stack]
        made = Node(
            name=f":{node.name}",
            op=op,
            args=self._value(args),
            kwargs={k: self._value(x) for k, x in kwargs.items() if k not in _PLACEMENT},
            calls=tuple(call for call in calls if call[0] and call[0] in self._paths),
            batch_axis=self._batch_axis(node) if op in RANDOM_OPERATORS else None,
        )
        result = node.meta.get("val")
        if internals.depends_on_values(result) or op == "_local_scalar_dense.default":
            raise UserError(
                f"{self._model} takes a size or a number from a tensor's values{made.place}, "
                f"and a step is compiled once for all batches. {_USE_WHERE}"
            )
        if op not in _KNOWN or any(x.is_complex() for x in internals.tensors_in(result)):
            raise UserError(
                f"{self._model} uses the operator {op.removesuffix('.default')}{made.place}, "
                "which Ropeway cannot import. Write it with other operators."
            )
        return made

    def _batch_axis(self, node: torch.fx.Node) -> int | None:
        if _name_of(node.target).endswith(".input"):  # a recurrent layer puts its batch first
            return 0
        for axis, size in enumerate(internals.tensors_in(node.meta["val"])[0].shape):
            if (
                not isinstance(size, int)
                and internals.expression_of(size).free_symbols & self._batch
            ):
                return axis
        return None

    def _value(self, x: Any) -> Any:
        """Returns an argument as plain JSON."""
        if isinstance(x, list | tuple):
            return [*map(self._value, x)]
        if isinstance(x, torch.fx.Node):
            return f"%{self._names.get(x.name, f':{x.name}')}"
        if isinstance(x, torch.dtype):
            return _dtype_name(x)
        is_plain = x is None or isinstance(x, int) or (isinstance(x, float) and math.isfinite(x))
        return x if is_plain else str(x)


def _is_of_a_norm(result: torch.fx.Node) -> bool:
    """Returns whether a result is a batch norm's new statistic."""
    return result.target is operator.getitem and _name_of(result.args[0].target) == TRAINING_NORM


def _name_of(target: object) -> str:
    if internals.schema_of(target):
        return str(target).removeprefix("aten.").removeprefix("ropeway.")
    return f"python.{getattr(target, '__name__', target)}"


def _unprefixed(name: str) -> str:
    return name.removeprefix(PREFIX).removeprefix(".")


def _dtype_name(dtype: torch.dtype) -> Dtype:
    if dtype == torch.bool:
        return "bool"
    if dtype == torch.uint8:
        return "uint8"
    return "float32" if dtype.is_floating_point else "int32"


def _stored(x: torch.Tensor) -> Stored:
    is_parameter = isinstance(x, torch.nn.Parameter) and x.is_floating_point()
    role = "buffer" if not is_parameter else "parameter" if x.requires_grad else "frozen"
    return Stored.model_validate({"shape": x.shape, "dtype": _dtype_name(x.dtype), "role": role})


def _own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns the state dict without the further names of tied arrays, and without counters."""
    ties, named = _ties(module), module.state_dict(keep_vars=True).items()
    return {name: x for name, x in named if name not in ties and not name.endswith(_COUNTER)}


def _ties(module: torch.nn.Module) -> dict[str, str]:
    """Returns the first name of each array that the state dict has under a further one."""
    first: dict[int, str] = {}
    named = module.state_dict(keep_vars=True).items()
    return {name: first[id(x)] for name, x in named if first.setdefault(id(x), name) != name}
