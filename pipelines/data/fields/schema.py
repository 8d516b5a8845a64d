"""The named fields of a dataset, through which every route encodes its examples."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .array import Array
from .column import Column
from .field import Field, Input, Label, Selection
from .layout import Layout, unique_names
from .number import Number
from .preprocessing import Inputs, Wish
from .row import CODES, Row
from .text import Text
from .tokens import Tokens
from .values import Indexable, Misfit, Values, fields_of, map_fields, shapes_text
from .window import Window

if TYPE_CHECKING:
    from .table import Table

_SHOWN_COLUMNS = 30  # under one heading of a plan


class Encoded(NamedTuple):
    """New examples as a model's arrays, and warnings about them."""

    inputs: Any  # an `Indexable`, or a dict of them
    warnings: list[str]


@dataclass(frozen=True)
class Schema:
    """The fields of a model's inputs and of its label. It is stored with the weights."""

    inputs: tuple[Input, ...] = ()
    label: Label | None = None
    is_dict: bool = False  # whether the user gave a dict, which stays one even with one entry
    headings: tuple[str, ...] = ()  # the names of a lone input's values, if they have any
    layout: Layout | None = None  # if the inputs were a table's columns

    @cached_property
    def preprocessing(self) -> Inputs:
        """The preprocessing of the model's input, or of each array if that is a dict."""
        return self._tree({name: x for field in self.inputs for name, x in field.arrays.items()})

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.label.class_names if self.label else ()

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.label.label_names if self.label else ()

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.class_names or self.label_names

    @property
    def is_lone(self) -> bool:
        """Whether there is one input, which the user gives without a name."""
        return len(self.inputs) == 1 and not self.is_dict

    @property
    def row(self) -> Row | None:
        """The input that a table's plain columns make, if there are any."""
        return next((field for field in self.inputs if isinstance(field, Row)), None)

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.row.columns if self.row else ()

    @property
    def is_a_table(self) -> bool:
        """Whether the inputs were a table's columns, or are one row of features."""
        if self.layout or isinstance(like := self.preprocessing, dict):
            return bool(self.layout)
        return like.kind == "features" and not like.stored_shape[1:]

    @property
    def category_counts(self) -> tuple[int, ...]:
        """The number of codes of each embedded column."""
        return self.row.code_counts if self.row else ()

    @property
    def language(self) -> Window | None:
        """The text that the model continues, if it is a language model."""
        windows = (field for field in self.inputs if isinstance(field, Window))
        return next(windows, None) if isinstance(self.label, Tokens) else None

    @property
    def text(self) -> Text | None:
        """The input that is a text, if one is. All of a table's text columns make one."""
        return next((field for field in self.inputs if isinstance(field, Text)), None)

    @property
    def model_arguments(self) -> dict[str, Any]:
        """What a model's constructor may ask for by name."""
        shapes = map_fields(lambda x: x.input_shape, self.preprocessing)
        own = {name: x for field in self.inputs for name, x in field.model_arguments.items()}
        return {"input_shape": shapes, "category_counts": self.category_counts} | own

    @property
    def task_arguments(self) -> dict[str, Any]:
        """What a task's constructor may ask for by name."""
        names = {"class_names": self.class_names, "label_names": self.label_names}
        tokenizer = self.language.tokenizer if self.language else None
        return names | {"label_field": self.label, "tokenizer": tokenizer}

    def paired(self, values: Values) -> list[tuple[Input, Indexable]]:
        """Returns each field with its values, given one array or a dict with one for each."""
        if isinstance(values, Mapping):
            return [(field, values[field.name]) for field in self.inputs]
        return [(self.inputs[0], values)]

    def fit(self, values: Values, rows: np.ndarray, wishes: Mapping[str, Wish]) -> "Schema":
        """Returns the schema with what each field has measured on the training split's rows."""
        fitted = []
        for field, x in self.paired(values):
            try:
                fitted.append(field.fit(x, rows, wishes[field.name]))
            except Misfit as error:
                raise Misfit(f"For {field.name}, " * (len(self.inputs) > 1) + str(error)) from None
        return replace(self, inputs=tuple(fitted))

    def encode(self, values: Values, read_by: "Schema") -> Any:
        """Returns the model's arrays for values that this schema or its proposal has read."""
        pairs = zip(self.inputs, read_by.paired(values), strict=True)
        arrays = (field.encode(x, reader).items() for field, (reader, x) in pairs)
        return self._tree({name: x for items in arrays for name, x in items})

    def lengths(self, inputs: Any) -> np.ndarray | None:
        """Returns each example's number of tokens without padding, given the model's arrays."""
        if not self.text:
            return None
        return (inputs[self.text.name] if isinstance(inputs, Mapping) else inputs).lengths

    def cells(self, values: Values, row: int) -> dict[str, object]:
        """Returns an example as the user has it, with any text first. Images are left out."""
        pairs = sorted(self.paired(values), key=lambda pair: pair[0] is not self.text)
        return {k: x for f, own in pairs for k, x in f.decode(own[np.array([row])][0]).items()}

    def parts(self, examples: Any) -> dict[str, Any]:
        """Returns what each field is to read of a DataFrame, records, arrays, files or texts."""
        names = [field.name for field in self.inputs]
        if self.is_dict:
            if not isinstance(examples, Mapping) or not examples.keys() >= {*names}:
                raise Misfit(f"The model reads a dict with {', '.join(names)}. Give one.")
            return {name: examples[name] for name in names}
        if self.text and not self.layout and len(getattr(examples, "columns", ())) == 1:
            examples = examples.to_numpy()  # under any heading
        first = examples[0] if isinstance(examples, list | tuple) and examples else examples
        is_named = hasattr(examples, "columns") or isinstance(first, Mapping)
        are_plain = all(column.is_plain for column in self.columns)
        takes_it = not is_named and (not self.columns or (are_plain and _are_numbers(examples)))
        if takes_it and len(names) == 1:
            return {names[0]: examples}
        from .frames import as_table

        layout, fields = self.as_columns
        return self.parts_of_table(as_table(examples, layout, fields))

    def parts_of_table(self, table: "Table") -> dict[str, Any]:
        """Returns what each field is to read of a table."""
        layout, fields = self.as_columns
        found = layout.locate(table.names, table.width, table.file)
        if not (self.layout or self.text):
            numbers = Row(columns=tuple(x for x in fields if isinstance(x, Column)))
            return {self.inputs[0].name: numbers.read(Selection(table, found))}
        indices = iter(found)
        return {
            field.name: Selection(table, [next(indices) for _ in field.by_column])
            for field in self.inputs
        }

    @cached_property
    def as_columns(self) -> tuple[Layout, tuple[Field, ...]]:
        """The columns of a table of new examples. An array has a column for each of its values."""
        if self.layout:
            return self.layout, tuple(x for y in self.inputs for x in y.by_column)
        if isinstance(self.preprocessing, dict):
            raise Misfit(f"The model reads a dict with {', '.join(self.preprocessing)}. Give one.")
        if text := self.text:
            return Layout(text.columns, tuple(range(len(text.columns)))), text.by_column
        positions = tuple(range(math.prod(self.preprocessing.stored_shape)))
        names = tuple(unique_names(self.headings) or map(str, positions))
        layout = Layout(names, positions, has_header=bool(self.headings))
        return layout, tuple(Number(name=name, fill=None) for name in names)

    @property
    def sent_as(self) -> Layout | None:
        """The columns in which a request holds its examples, unless it holds arrays or files."""
        return self.as_columns[0] if self.text and not self.is_dict else self.layout

    @property
    def takes_positions(self) -> bool:
        """Whether a request may leave out the names of the columns that it is `sent_as`."""
        if not (layout := self.sent_as):
            return False
        are_numbers = sum(column.is_plain for column in self.columns) == len(layout.names)
        is_one_text = self.text is not None and len(layout.names) == 1
        return are_numbers or is_one_text or not layout.has_header

    def typical_row(self) -> list[object] | None:
        """Returns a usual cell for each of the `columns`, unless the model reads other inputs."""
        if self.inputs != (self.row,):
            return None
        return [column.decode(column.fill or 0) for column in self.columns]

    def read(self, parts: Mapping[str, Any]) -> Encoded:
        """Reads and encodes new examples, from what `parts` or `parts_of_table` gave."""
        values = {field.name: field.read(parts[field.name]) for field in self.inputs}
        if len({x.shape[0] for x in values.values()}) > 1:
            raise Misfit("Each of the inputs needs the same number of examples.")
        warnings = [text for field, x in self.paired(values) for text in field.novelties(x)]
        return Encoded(self.encode(values, self), warnings)

    def loosened(self) -> "Schema":
        """Returns the schema with a table of plain numbers as an array, and else unchanged."""
        row = self.row
        if row and len(self.inputs) == 1 and row.is_identity and row.preprocessing:
            return replace(self, inputs=(Array(preprocessing=row.preprocessing),), layout=None)
        return self

    def require_alike(self, found: "Schema") -> None:
        """Refuses a dataset that a model with this schema would misread."""
        if self.language and found.language and found.language.length <= (self.language.limit or 0):
            found = replace(found, inputs=self.inputs)
        for what, aspect in _ASPECTS.items():
            require_same(what, aspect(found), aspect(self))
        if found.headings and self.headings and not (found.layout and self.layout):
            require_same("column order", found.headings, self.headings)
        if found.label_names and self.label_names:
            require_same("list of labels", found.label_names, self.label_names)

    @property
    def extent(self) -> str:
        """The size of one example, as the user would give it."""
        if not self.is_lone:
            named = (x.extent if x is self.row else f"{x.name} {x.extent}" for x in self.inputs)
            return ", ".join(named)
        extent = self.inputs[0].extent
        if self.text:
            return f"text of {extent}"
        return f"{extent} values" if extent.isdigit() else extent

    def describe(self) -> str:
        """Returns a line that tells the user how the inputs are treated."""
        if not self.is_lone:
            return "; ".join(f"{field.name}: {field.describe()}" for field in self.inputs)
        return self.inputs[0].describe()

    def column_rows(self) -> list[tuple[str, str, str]]:
        """Returns the heading, the name and the treatment of each column except the labels."""
        if not self.layout:
            return []
        used = [row for field in self.inputs for row in field.column_rows()]
        return used + [("left out", *pair) for pair in self.layout.left_out]

    def column_plan(self) -> dict[str, str]:
        """Returns a line for each kind of column, by heading."""
        lists = defaultdict[str, list[str]](list)
        for heading, name, treatment in self.column_rows():
            lists[heading].append(f"{name} ({treatment})" if treatment else name)
        for names in lists.values():
            if (more := len(names) - _SHOWN_COLUMNS) > 0:
                names[_SHOWN_COLUMNS:] = [f"and {more:,} more, listed in reports/columns.csv"]
        return {heading: ", ".join(names) for heading, names in lists.items()}

    def _tree(self, arrays: dict[str, Any]) -> Any:
        is_lone = len(arrays) == 1 and not self.is_dict and CODES not in arrays
        return next(iter(arrays.values())) if is_lone else fields_of(arrays)


def _are_numbers(examples: object) -> bool:
    with suppress(ValueError):
        return np.asarray(examples).dtype.kind in "buif"
    return False


def require_same(what: str, found: object, wanted: object) -> None:
    """Refuses a dataset in which something is not what a model was trained with."""
    if found != wanted:
        raise Misfit(
            f"The dataset's {what} is {str(found)[:120]}, and from_run was trained with "
            f"{str(wanted)[:120]}. Use data of the same kind."
        )


_ASPECTS = {
    "kind of inputs": lambda schema: (
        "a table with words, dates or gaps" if schema.loosened().columns else "numbers"
    ),
    "example shape": lambda x: shapes_text(map_fields(lambda y: y.stored_shape, x.preprocessing)),
    "largest stored value": lambda schema: ", ".join(
        f"{like.max_value:g}" for like in fields_of(schema.preprocessing).values()
    ),
    "class list": lambda schema: schema.class_names,
}
