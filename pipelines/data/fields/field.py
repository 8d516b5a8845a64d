"""What a field is: one input or label, with all that is particular to its kind.

A kind is a module of this package with a frozen dataclass of the same name, which derives from
`Input`, `Label` or `column.Column`. Its attributes are what is stored.
"""

import abc
import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from .preprocessing import Preprocessing, Wish
from .values import Indexable, Misfit, shapes_text

if TYPE_CHECKING:
    from .table import Table


class Selection(NamedTuple):
    """Some columns of a table, as a field is given them to read."""

    table: "Table"
    indices: Sequence[int]
    advice: str = ""  # for the error about a cell that is refused


@dataclass(frozen=True, kw_only=True)
class Field(abc.ABC):
    """One input or label. A reader proposes it, and the training split decides the rest."""

    name: str = "inputs"

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @abc.abstractmethod
    def describe(self) -> str:
        """Returns a phrase that tells the user what was decided."""


@dataclass(frozen=True, kw_only=True)
class Input(Field):
    """A field that a model reads.

    What the user has is *read* as values, which are hashed and split. They are *encoded* as arrays
    on the host, batch by batch, and those are *preprocessed* on the device.
    """

    packages: ClassVar[tuple[str, ...]] = ()  # that it imports, beyond those of every served model
    can_be_drawn: ClassVar[bool] = True  # whether a picture of its arrays shows anything

    @abc.abstractmethod
    def read(self, given: Any) -> Indexable:
        """Returns the values [examples, ...] of new cells, files, texts or arrays."""

    @abc.abstractmethod
    def fit(self, values: Indexable, rows: np.ndarray, wish: Wish) -> Self:
        """Returns the field with what it has measured on these rows."""

    def encode(self, values: Indexable, read_by: Self) -> dict[str, Indexable]:
        """Returns the model's arrays by name, for values that this field or its proposal read."""
        return {self.name: values}

    @property
    @abc.abstractmethod
    def arrays(self) -> dict[str, Preprocessing]:
        """The preprocessing of each array that `encode` returns."""

    def novelties(self, values: Indexable) -> list[str]:
        """Returns a warning for each way in which new values differ from the training split."""
        return []

    def describe(self) -> str:
        return self.arrays[self.name].describe()

    @property
    def extent(self) -> str:
        """The size of one example, as the user would give it."""
        return shapes_text(self.arrays[self.name].stored_shape) or "1"

    @property
    def by_column(self) -> tuple[Field, ...]:
        """The field that reads each of its columns in a table."""
        return (self,)

    def column_rows(self) -> list[tuple[str, str, str]]:
        """Returns the heading, the name and the treatment of each of its columns in a table."""
        return [(f"{self.kind}s", self.name, self.extent)]

    def decode(self, values: np.ndarray) -> dict[str, object]:
        """Returns one example's values as cells by their columns' names, if they can be shown."""
        return {}

    @property
    def model_arguments(self) -> dict[str, object]:
        """What a model's constructor may ask for by name."""
        return {}

    @property
    def meaning(self) -> Mapping[str, object]:
        """What its values stand for, such as their categories. It counts in the data's hash."""
        return {}

    def comparable(self, values: Indexable) -> Indexable:
        """Returns values that are the same for an example whichever others were read with it."""
        return values

    def evidence(self, position: int) -> float:
        """Returns as how many independent numbers one of an example's values counts.

        That decides whether two equal examples are copies, or agree by chance.
        """
        return 1


@dataclass(frozen=True, kw_only=True)
class Label(Field):
    """A field that a model predicts."""

    name: str = "labels"
    class_names: tuple[str, ...] = ()

    @property
    def label_names(self) -> tuple[str, ...]:
        """The names of the labels' columns, if they are not classes."""
        return ()

    @property
    def choices(self) -> int:
        """The number of values that a label chooses among, or 0 if that is not known."""
        return len(self.class_names)

    def decode(self, predicted: np.ndarray) -> Any:
        """Returns predictions in the values, the type and the size that the user's labels have."""
        return predicted

    def describe(self) -> str:
        return f"{len(self.class_names):,} classes"


def kind_named(name: str) -> Any:
    """Returns the class of a kind of field, or of another value that a schema stores."""
    if not name.isalpha():
        raise Misfit(f"{name} is no kind of field.")
    return getattr(importlib.import_module(f".{name}", __package__), name.title())


def to_json(value: object) -> Any:
    """Returns a field, a schema or a part of either as plain JSON values."""
    if dataclasses.is_dataclass(value):
        stored = {x.name: to_json(getattr(value, x.name)) for x in dataclasses.fields(value)}
        return {"type": type(value).__name__.lower()} | stored
    return list(map(to_json, value)) if isinstance(value, tuple | list) else value


def from_json(stored: object) -> Any:
    """Returns the value for which `to_json` gave this."""
    if isinstance(stored, dict) and "type" in stored:
        attributes = {name: from_json(x) for name, x in stored.items() if name != "type"}
        return kind_named(stored["type"])(**attributes)
    return tuple(map(from_json, stored)) if isinstance(stored, list | tuple) else stored
