"""NumPy's .npz and .npy, under the names that Keras, MedMNIST and most people give them."""

from dataclasses import replace
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.arrays.formats import NamedArray, keys_of, read_numpy
from ropeway.pipelines.data.readers.arrays.splits import source_of
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.source import Source
from ropeway.ranges import InputKind, LabelKind

SUFFIXES = (".npy", ".npz")
_UNNAMED = {"arr_0": "inputs", "arr_1": "labels"}


def load(
    path: Path,
    ignore_label: int | None = None,
    label_kind: LabelKind = "auto",
    input_kind: InputKind | None = None,
) -> Source:
    """Reads one .npz file, or a folder of .npz and .npy files.

    Given a .npy file, it reads the whole folder that holds the file.
    """
    found: dict[tuple[str, str], NamedArray] = {}
    unused = []
    for file in _files(path):
        keys = keys_of(file)
        for key in keys:
            if not (role := _role(file, key, len(keys))):
                unused.append(key or file.name)
                continue
            slot = finding.split_of(key) or finding.split_of(file.stem) or "train", role
            array = read_numpy(file, key)
            if slot in found:
                raise UserError(
                    f"Both {found[slot].name} and {array.name} look like the {' '.join(slot)}. "
                    "Keep one."
                )
            found[slot] = array
    if not found:
        raise UserError(
            f"dataset.path={path} has {', '.join(unused[:8]) or 'no arrays'}. "
            "Name them x_train and y_train, or train_images and train_labels."
        )
    source = source_of(found, str(path), label_kind=label_kind, input_kind=input_kind)
    notes = [f"Arrays that are not used: {', '.join(unused[:8])}."] if unused else []
    return replace(source, ignore_label=ignore_label, notes=(*source.notes, *notes))


def _files(path: Path) -> list[Path]:
    if finding.require(path).is_file() and path.suffix.lower() != ".npy":
        return [path]
    found = map(Path, finding.files_under(path if path.is_dir() else path.parent, depth=0))
    return [file for file in found if file.suffix.lower() in SUFFIXES]


def _role(file: Path, key: str, count: int) -> str | None:
    """Returns "inputs" or "labels" if that is what one of a file's `count` arrays holds."""
    if {"names", "name"} & {*finding.words(key or file.stem)}:  # such as target_names
        return None
    implied = {1: finding.role_of(file.stem), 2: _UNNAMED.get(key)}.get(count)
    return finding.role_of(key) or implied
