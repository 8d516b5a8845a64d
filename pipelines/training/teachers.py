"""Frozen models that a task can call: other runs' models, and earlier or averaged weights."""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ropeway.devices.target import Tree
from ropeway.errors import UserError
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays, Weights

Held = dict[str, Arrays]  # each teacher's own arrays, which a step gets in its state


@dataclass(frozen=True, eq=False)
class Teacher:
    """A frozen model. Its arrays are the student's, apart from those that it holds itself."""

    network: Network
    shapes: Arrays = field(default_factory=dict)  # of the arrays that it holds
    arrays: Callable[[], Arrays] = dict
    is_average: bool = False  # whether it takes the moving average in place of the student's


def held_shapes(teachers: Mapping[str, Teacher]) -> Held | None:
    """Returns the shapes of what the teachers hold, or None without teachers."""
    return {name: teacher.shapes for name, teacher in teachers.items()} or None


def held_arrays(teachers: Mapping[str, Teacher]) -> Held | None:
    """Returns what the teachers hold, or None without teachers."""
    return {name: teacher.arrays() for name, teacher in teachers.items()} or None


@dataclass(frozen=True, eq=False)
class Lesson:
    """What a task's `losses` may ask for, beside the model, the batch and the random keys."""

    step: Tree = 1
    total_steps: Tree = 1
    label_smoothing: Tree = 0.0
    # With None, the student stands in for any teacher that the task asks for.
    teachers: Mapping[str, Teacher] | None = field(default_factory=dict)
    held: Held | None = None
    average: Weights | None = None  # by default, the weights themselves are the average


class Taught(Mapping[str, Any]):
    """The teachers by name, as a task gets them for one batch."""

    def __init__(
        self, lesson: Lesson, student: Network, weights: Weights, stored: Tree, inputs: Tree
    ) -> None:
        self._lesson, self._student, self._weights = lesson, student, weights
        self._stored, self._inputs = stored, inputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._lesson.teachers or ())

    def __len__(self) -> int:
        return len(self._lesson.teachers or ())

    def __contains__(self, name: object) -> bool:
        return self._lesson.teachers is None or name in self._lesson.teachers

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            return default
        return _Frozen(partial(self._call, name), self._teacher(name).network.structure)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise UserError(f"The task asks for the teacher {name}. Add teachers.{name}=RUN.")
        return self.get(name)

    def _teacher(self, name: str) -> Teacher:
        return self._lesson.teachers[name] if self._lesson.teachers else Teacher(self._student)

    def _call(self, name: str, function: Callable[..., Tree], /, *args: Any, **kwargs: Any) -> Tree:
        """Returns `function(the teacher's module, *args, **kwargs)`."""
        lesson, teacher = self._lesson, self._teacher(name)
        own = (lesson.average if teacher.is_average else None) or self._weights
        arrays = jax.lax.stop_gradient(own.arrays) | (lesson.held or {}).get(name, {})
        network, stored = teacher.network, self._stored
        converts = network is not self._student and bool(args) and self._are_inputs(args[0])
        if converts and args[0] is not self._inputs:
            stored = jax.tree.map(lambda x, y: x.undone(y), self._student.preprocessing, args[0])

        def call(model: Any, inputs: Tree) -> Tree:
            return function(model, *((inputs, *args[1:]) if converts else args), **kwargs)

        with jax.named_scope(f"teachers.{name}"):
            return network.call(call, network.shapes.with_values(arrays), stored).result

    def _are_inputs(self, given: Tree) -> bool:
        """Returns whether something has the form of the student's inputs."""

        def form(tree: Tree) -> Tree:
            return jax.tree.map(lambda x: str(jnp.shape(x)[1:]), tree)

        return form(given) == form(self._inputs)


@dataclass(frozen=True)
class _Frozen:
    """A teacher or one of its layers, with the methods, layers and variables of its module."""

    _apply: Callable[..., Tree]  # applies a function to the teacher's module
    _structure: Any
    _find: Callable[[Any], Any] = lambda module: module

    def __call__(self, *args: Any, **kwargs: Any) -> Tree:
        return self._apply(lambda model, *x, **y: self._find(model)(*x, **y), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._structure)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._part(operator.attrgetter(name))

    def __getitem__(self, index: Any) -> Any:
        return self._part(operator.itemgetter(index))

    def state(self, *filters: Any) -> Tree:
        """Returns what `nnx.state` does for a module."""
        return self._apply(lambda model: nnx.state(self._find(model), *filters))

    def _part(self, within: Callable[[Any], Any]) -> Any:
        if isinstance(part := within(self._structure), nnx.Variable):
            return self._apply(lambda model: within(self._find(model))[...])
        if callable(part) or isinstance(part, nnx.Module):
            return _Frozen(self._apply, part, lambda model: within(self._find(model)))
        return part
