"""`dataset=text_folder`: a folder of text files for each class."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.classes import Classes
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.text import Text
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.class_folders import from_folders
from ropeway.pipelines.data.readers.decoding import Encodings, encoding_of
from ropeway.pipelines.data.source import Examples, Source

_UNLABELLED = ("unsup", "unlabeled", "unlabelled")  # folders that stand beside the classes
_READ_BYTES = 2**18  # of each file, which is far more than any model reads


def load(path: Path, encoding: Encodings) -> Source:
    """Reads a text from each file, and its class from its folder's name."""
    if not files.require(path).is_dir():
        raise UserError(f"dataset.path={path} is a file. For a table of texts, use dataset=table.")
    found = from_folders(path, "texts", is_text)
    if "train" not in found.listings:
        raise UserError(
            f"dataset.path={path} has no training texts. It needs a folder of .txt files for each "
            "class."
        )
    notes, schema = found.notes, Schema((field := Text(),))
    notes += [
        f"{x.name} has no classes, so it is left for pipeline=predict." for x in found.unlabelled
    ]
    classes = Classes.among(found.listings["train"].labels, path, notes)
    splits: dict[str, Any] = {}
    for split, listing in found.listings.items():
        texts = field.read(texts_in(listing.paths, encoding))
        indices = classes.encode(listing.labels, listing.paths.__getitem__)
        original = partial(schema.cells, texts)
        splits[split] = Examples(texts, indices, listing.paths, listing.keys, original=original)
    return Source(
        **splits,
        class_names=classes.class_names,
        origin=str(path),
        notes=tuple(notes),
        schema=schema,
    )


def is_text(path: str) -> bool:
    """Returns whether a file is named as a text, or by a number alone, as messages often are."""
    file = Path(path)
    is_named_so = file.suffix.lower() in (".txt", ".text", ".md") or file.name.isdecimal()
    return is_named_so and file.parent.name.lower() not in _UNLABELLED


def texts_in(paths: Sequence[str], encoding: Encodings, most: int = _READ_BYTES) -> np.ndarray:
    """Returns each file's text, from up to `most` of its bytes."""

    def text_of(file: Path) -> str:
        with files.open_binary(file) as stream:
            content = stream.read(most)
        is_ascii = content.isascii() and b"\0" not in content  # detection is slow for many files
        used = "ascii" if is_ascii else encoding_of(content, file, encoding)
        try:
            return content.decode(used, "replace").removeprefix("\ufeff")
        except LookupError as error:
            raise UserError(f"dataset.encoding is not understood: {error}.") from None

    return np.array([text_of(Path(path)) for path in paths], object)
