"""`dataset=text_folder`: a folder of text files for each class."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.classes import Classes
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.text import Text
from ropeway.pipelines.data.readers.files import finding, opening
from ropeway.pipelines.data.readers.files.class_folders import list_folders
from ropeway.pipelines.data.readers.files.opening import Encodings, encoding_of
from ropeway.pipelines.data.source import Source

_UNLABELLED = ("unsup", "unlabeled", "unlabelled")  # folders that stand beside the classes
_READ_BYTES = 2**18  # of each file, which is far more than any model reads


def load(path: Path, encoding: Encodings) -> Source:
    """Reads a text from each file, and its class from its folder's name."""
    if not finding.require(path).is_dir():
        raise UserError(f"dataset.path={path} is a file. For a table of texts, use dataset=table.")
    found = list_folders(path, "texts", is_text)
    if "train" not in found.listings:
        raise UserError(
            f"dataset.path={path} has no training texts. It needs a folder of .txt files for each "
            "class."
        )
    field, notes = Text(), found.notes
    schema = Schema((field,))
    notes += [
        f"{x.name} has no classes, so it is left for pipeline=predict." for x in found.unlabelled
    ]
    classes = Classes.among(found.listings["train"].labels, path, notes)
    splits = {}
    for split, listing in found.listings.items():
        texts = field.read(texts_in(listing.paths, encoding))
        examples = listing.examples(texts, classes)
        splits[split] = replace(examples, original=partial(schema.cells, texts))
    return Source(
        splits["train"], classes.class_names, origin=str(path), notes=tuple(notes), schema=schema
    ).with_parts(splits)


def is_text(path: str) -> bool:
    """Returns whether a file is named as a text, or by a number alone, as messages often are."""
    file = Path(path)
    is_named_so = file.suffix.lower() in (".txt", ".text", ".md") or file.name.isdecimal()
    return is_named_so and file.parent.name.lower() not in _UNLABELLED


def texts_in(
    paths: Sequence[str], encoding: Sequence[str] | None, most: int = _READ_BYTES
) -> np.ndarray:
    """Returns each file's text, from up to `most` of its bytes."""

    def text_of(file: Path) -> str:
        with opening.open_binary(file) as stream:
            content = stream.read(most)
        used = "ascii" if opening.is_ascii(content) else encoding_of(content, file, encoding)
        return content.decode(used, "replace").removeprefix("\ufeff")

    return np.array([text_of(Path(path)) for path in paths], object)
