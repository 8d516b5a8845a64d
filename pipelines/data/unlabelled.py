"""Finding the new examples that a model is to predict for. Its schema encodes them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.field import Selection
from ropeway.pipelines.data.fields.image import Image, Pixels
from ropeway.pipelines.data.fields.layout import loose_name
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.values import Misfit, View, map_fields, shapes_text
from ropeway.pipelines.data.readers import npz, text_folder
from ropeway.pipelines.data.readers.arrays.formats import is_idx, keys_of, read_idx, read_numpy
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.readers.images import cache
from ropeway.pipelines.data.readers.tables.formats import Dialect
from ropeway.pipelines.data.readers.tables.image_paths import paths_in
from ropeway.pipelines.data.readers.tables.inputs import id_columns, text_columns
from ropeway.pipelines.data.refusing import refusing
from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.splits import Split


@dataclass(frozen=True)
class Unlabelled:
    """Examples to predict. Only those that are image files have names, which are their paths."""

    split: Split
    rows: np.ndarray  # each example's place among those that were given
    unreadable: Mapping[str, str]  # the reason for each file that is left out
    warnings: Sequence[str]
    files: Sequence[str] = ()  # the examples' names, relative to the input's folder
    ids: Mapping[str, list[str]] = field(default_factory=dict)  # a table's id columns, as typed
    notes: Sequence[str] = ()

    @property
    def places(self) -> dict[str, Sequence[object]]:
        """The column that says where each example stood: its `file`, or its `row` from 1."""
        return {"file": self.files} if self.files else {"row": (self.rows + 1).tolist()}

    @property
    def names(self) -> Sequence[str]:
        """The names that a task's `tabulate` is given."""
        return self.split.examples.names or [f"row_{row + 1}" for row in self.rows]


@refusing()
def read_unlabelled(
    path: Path, schema: Schema, options: Mapping[str, Any], columns: Sequence[str] | None = None
) -> Unlabelled:
    """Reads a file or a folder of examples. `options` are the dataset's settings.

    `columns` hold the text, for a model of text that was trained on no table.
    """
    where = f"input={finding.require(path, 'input')}"
    is_only_text = _is_only_text(schema)
    if columns and (schema.layout or not is_only_text):
        raise UserError("pipeline.columns does not apply, as the model knows its own. Unset it.")
    are_texts = is_only_text and not columns and (path.is_dir() or text_folder.is_text(str(path)))
    if are_texts and (read := _texts(path, schema, Dialect.of(options, ()).encoding)):
        return read
    if schema.is_dict:
        names = [each.name for each in schema.inputs]
        if path.suffix.lower() != ".npz" or not {*names} <= {*keys_of(path)}:
            raise UserError(f"{where} must be a .npz file with the arrays {', '.join(names)}.")
        return _read({name: read_numpy(path, name).values for name in names}, schema, where)
    is_images = path.is_dir() or finding.is_image(path.name)
    is_array = is_idx(path.name) or path.suffix.lower() in npz.SUFFIXES
    if not (is_images or is_array):
        return _table(path, schema, options, columns)
    is_for_tables = schema.text or (is_images and (schema.columns or schema.inputs[1:]))
    if is_for_tables or not all(column.is_plain for column in schema.columns):
        raise UserError(f"{where} is not a table, and the model reads one. Give a table's file.")
    if is_array:
        return _read(schema.parts(_only_array(path)), schema, where)
    return _images(path, schema)


@refusing()
def from_memory(given: object, schema: Schema) -> Unlabelled:
    """Reads examples from a DataFrame, records, an array, a dict of arrays or a list of paths."""
    text, columns = schema.text, [str(x).casefold() for x in getattr(given, "columns", ())]
    if text and not schema.layout and columns[1:] and not {*columns} >= {*text.columns}:
        raise UserError("It is not clear which column has the text. Give it alone, as frame[NAME].")
    return _read(schema.parts(given), schema, "")


def _is_only_text(schema: Schema) -> bool:
    return bool(schema.text and not (schema.inputs[1:] or schema.is_dict))


def _images(path: Path, schema: Schema) -> Unlabelled:
    """Reads one image file, or all that are under a folder."""
    folder, found = (
        (path, finding.files_under(path)) if path.is_dir() else (path.parent, [str(path)])
    )
    if not (paths := list(filter(finding.is_image, found))):
        raise UserError(f"input={path} holds no images. Check the path.")
    read = _read(schema.parts(paths), schema, f"input={path}")
    return replace(read, files=[name.removeprefix(f"{folder}/") for name in read.files])


def _table(
    path: Path, schema: Schema, options: Mapping[str, Any], columns: Sequence[str] | None
) -> Unlabelled:
    """Reads each row of a table, with its ids and the images that it names."""
    layout, fields = schema.as_columns
    table = Dialect.of(options, layout.missing_values).open_like(path, layout, fields)
    notes = list(table.notes)
    if (text := schema.text) and not schema.layout:
        text = replace(text, columns=(*text_columns(table, columns, text.columns),))
        schema = replace(schema, inputs=(text,))
        layout, fields = schema.as_columns
        notes.append(f"The text is taken from {', '.join(text.columns)}.")
    if _is_only_text(schema) and table.width == 1:  # an empty row is then an empty text
        table = table.with_empty_rows()
    located = layout.locate(table.names, table.width, path)
    images = [index for x, index in zip(fields, located, strict=True) if isinstance(x, Image)]
    table = replace(table, objects={index: paths_in(table, index, notes) for index in images})
    read = _read(schema.parts_of_table(table), schema, "")
    ids = {
        table.name(index) or "index": np.array(table.texts(index), object)[read.rows].tolist()
        for index in sorted({*id_columns(table, layout, options.get("id_column")), *images})
    }
    return replace(read, ids=ids, notes=notes)


def _texts(path: Path, schema: Schema, encoding: Sequence[str] | None) -> Unlabelled | None:
    """Reads each text file in a folder, or each line of one file, unless that is a table."""
    assert schema.text
    if path.is_dir():
        if not (paths := list(filter(text_folder.is_text, finding.files_under(path)))):
            raise UserError(f"input={path} holds no .txt files. Check the path.")
        read = _read(schema.parts(text_folder.texts_in(paths, encoding)), schema, f"input={path}")
        return replace(read, files=[name.removeprefix(f"{path}/") for name in paths])
    lines = re.split(r"\r\n?|\n", text_folder.texts_in([str(path)], encoding, most=-1)[0])
    headings = map(loose_name, re.split(r"[\t,;|]", "".join(lines[:1]).replace('"', "")))
    if schema.text.columns[1:] or loose_name(schema.text.columns[0]) in headings:
        return None
    rows = np.flatnonzero([bool(line.strip()) for line in lines])
    read = _read(schema.parts([lines[row] for row in rows]), schema, f"input={path}")
    return replace(read, rows=rows, notes=["Each line is a text. For whole files, give a folder."])


def _read(parts: dict[str, object], schema: Schema, where: str) -> Unlabelled:
    """Encodes the examples. Image files go through the cache, and unreadable ones are left out."""
    unreadable: dict[str, str] = {}
    is_read, names = np.array(True), list[str]()
    for each in schema.inputs:
        takes_strings = each is schema.language or each is schema.text
        if takes_strings or not (paths := _paths(given := parts[each.name])):
            continue
        if not isinstance(each, Image):
            shape = shapes_text(each.arrays[each.name].stored_shape)
            raise UserError(
                f"{where or 'The input'} is images, and the model reads {shape}. "
                "Give a table or an array."
            )
        decoded = cache.decode_images(paths, each.format, f"{Path(paths[0]).parent} new")
        parts[each.name], is_read = Pixels(decoded.images), is_read & decoded.is_read
        unreadable |= decoded.unreadable
        names = [] if isinstance(given, Selection) or schema.is_dict else paths
    try:
        inputs, warnings = schema.read(parts)
    except Misfit as error:
        raise UserError(
            f"{where} does not fit the model. {error}" if where else str(error)
        ) from None
    if not (count := len(Examples(inputs))):
        raise UserError(f"{where or 'The input'} has no rows. Give at least one.")
    rows = np.flatnonzero(np.broadcast_to(is_read, count))
    names = [names[row] for row in rows] if names else []
    lengths = None if (every := schema.lengths(inputs)) is None else every[rows]
    chosen = map_fields(lambda x: View(x, rows=rows), inputs)
    examples = Examples(chosen, names=names or None, lengths=lengths)
    as_floats = getattr(schema.preprocessing, "kind", None) != "tokens"
    split = Split(examples, np.arange(len(rows)), as_floats)
    return Unlabelled(split, rows, unreadable, warnings, names)


def _paths(given: Any) -> list[str]:
    """Returns the examples as paths if that is what they are, and otherwise an empty list."""
    if isinstance(given, Selection):
        given = given.table.objects.get(given.indices[0])
    is_list = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1
    if is_list and all(isinstance(x, str | Path) for x in given):
        return [str(Path(x).expanduser()) for x in given]
    return []


def _only_array(file: Path) -> np.ndarray:
    if is_idx(file.name):
        return read_idx(file)
    keys = keys_of(file)
    inputs = keys if len(keys) == 1 else [key for key in keys if finding.role_of(key) == "inputs"]
    inputs = [key for key in inputs if finding.split_of(key) == "test"] or inputs
    if len(inputs) != 1:
        raise UserError(
            f"input={file} has {', '.join(keys) or 'no arrays'}. Save the examples alone, "
            "or as x_test."
        )
    return read_numpy(file, inputs[0]).values
