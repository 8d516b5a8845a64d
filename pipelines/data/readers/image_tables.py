"""Images whose labels are in a table: a manifest, or a file beside one split's images."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.field import Misfit
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.class_folders import Listing
from ropeway.pipelines.data.readers.decoding import Encodings
from ropeway.pipelines.data.readers.tables.formats import Dialect
from ropeway.pipelines.data.readers.tables.headers import LABEL_NAMES
from ropeway.pipelines.data.readers.tables.kinds import na_is_a_code
from ropeway.pipelines.data.readers.tables.roles import split_names

_PATH_NAMES = ("path", "file", "filename", "filepath", "image", "imagepath")
_SIDE_SUFFIXES = (".txt", ".csv", ".tsv")


def from_manifest(file: Path, encoding: Encodings) -> tuple[dict[str, Listing], list[str]]:
    """Lists each split's images from a table of paths and labels, with notes for the user."""
    table = Dialect(header=True, encoding=encoding).open(file)
    path, label = table.named(_PATH_NAMES), table.named(LABEL_NAMES)
    if path is None or label is None:
        raise UserError(
            f"The manifest {file} needs a header with path and label, and may have group and split."
        )
    group, split = table.named(["group", "groupid"]), table.named(["split", "subset", "set"])
    for column in path, label, group, split:
        if column is not None:
            table.require_single_lines(column)
            table.require_filled(column, na_is_value=na_is_a_code(table.columns[column]))
    names = [text.replace("\\", "/").removeprefix("./") for text in table.texts(path)]
    keys = names if group is None else [text.casefold() for text in table.texts(group)]
    splits = ["train"] * len(table) if split is None else split_names(table, split).tolist()
    rows = list(zip(names, table.texts(label), keys, splits, strict=True))
    first_with_key: dict[str, int] = {}
    group_of: dict[str, str] = {}
    for row, (name, _, key, row_split) in enumerate(rows):
        if splits[first := first_with_key.setdefault(key, row)] != row_split:
            raise UserError(
                f"{file} puts {key} in {splits[first]} (row {table.lines[first]}) and in "
                f"{row_split} (row {table.lines[row]}). Choose one."
            )
        if group_of.setdefault(name, key) != key:
            raise UserError(f"{table.place(row, path)} is in two groups. Keep one.")
    listings: dict[str, Listing] = {}
    for name, text, key, row_split in sorted(rows):  # so that sorting the sheet changes nothing
        listings.setdefault(row_split, Listing()).add(str(file.parent / name), text, key)
    unused = [x for i, x in enumerate(table.names) if x and i not in (path, label, group, split)]
    notes = [f"Columns that are not used: {', '.join(unused)}."] if unused else []
    return listings, [*table.notes, *notes]


def side_labels(
    folder: Path, images: Sequence[str], classes: Collection[str]
) -> tuple[Path, list[str]] | None:
    """Looks for a file in or beside a split's folder that labels its images.

    Returns that file and each image's label, or None if there is no such file.
    """
    split, known = files.split_of(folder.name), {name.casefold() for name in classes}
    beside = [
        x for x in files.files_under(folder.parent, 0) if files.split_of(Path(x).name) == split
    ]
    stems = {Path(image).stem for image in images}
    for file in map(Path, [*files.files_under(folder, 1), *beside]):
        if file.suffix.lower() not in _SIDE_SUFFIXES:
            continue
        columns = _columns(file)
        names = next((x for x in columns if _mostly_in({*map(_stem, x)}, stems)), None)
        others = (x for x in columns if x is not names)
        labels = next((x for x in others if _mostly_in([*map(str.casefold, x)], known)), None)
        if names and labels:
            found: dict[str, str] = {}
            for name, label in zip(names, labels, strict=True):
                if found.setdefault(_stem(name), label) != label:
                    raise UserError(f"{file} gives {name} two labels. Keep one.")
            if unlabelled := [image for image in images if not found.get(Path(image).stem)]:
                raise UserError(
                    f"{file} has no label for {unlabelled[0]}. Add it, or remove the image."
                )
            return file, [found[Path(image).stem] for image in images]
    return None


def _columns(file: Path) -> list[list[str]]:
    """Returns a file's columns, or none if the file is not a table.

    A header is left among the rows, which is harmless because it matches no image.
    """
    with suppress(UserError, Misfit):
        table = Dialect(header=False).open(file)
        if table.width > 1:
            return list(map(table.texts, range(table.width)))
        pairs = (line.partition(" ") for line in table.texts(0))
        return [list(map(str.strip, column)) for column in zip(*pairs, strict=True)]
    return []


def _stem(name: str) -> str:
    path = Path(name.replace("\\", "/"))
    return path.stem if files.is_image(name) else path.name


def _mostly_in(values: Collection[str], known: Collection[str]) -> bool:
    return 2 * sum(value in known for value in values) >= len(values)
