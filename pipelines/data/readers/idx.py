"""IDX, the format of MNIST and its relatives."""

from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.arrays.formats import NamedArray, is_idx, read_idx
from ropeway.pipelines.data.readers.arrays.splits import source_of
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.readers.sources.labels import with_classes
from ropeway.pipelines.data.source import Source

Files = dict[tuple[str, str], Path]  # by split, and by "inputs" or "labels"


def load(path: Path) -> Source:
    """Reads the IDX files in a folder or, given one file, those of the same dataset beside it."""
    if not (found := find(path)):
        raise UserError(
            f"dataset.path={path} holds no IDX files. Give the folder with "
            "train-images-idx3-ubyte and train-labels-idx1-ubyte, compressed or not."
        )
    return read_source(found, str(path))


def find(path: Path) -> Files:
    """Returns the IDX files of one dataset, by split and role.

    The search goes two folders deep, which is where torchvision and Kaggle put the files.
    """
    folder = path if finding.require(path).is_dir() else path.parent
    families: dict[tuple[str, ...], Files] = {}
    for file in map(Path, finding.files_under(folder, depth=2 if path.is_dir() else 0)):
        if is_idx(file.name) and (role := finding.role_of(file.name)):
            key = finding.split_of(file.name) or "train", role
            families.setdefault(_family(file, folder), {}).setdefault(key, file)
    if path.is_file():
        return families.get(_family(path, folder), {})
    if len(families) > 1:
        examples = " and ".join(
            str(next(iter(family.values()))) for family in list(families.values())[:2]
        )
        raise UserError(
            f"dataset.path={path} holds several datasets, such as {examples}. "
            "Name a file of one of them."
        )
    return next(iter(families.values()), {})


def _family(file: Path, root: Path) -> tuple[str, ...]:
    """Returns what the paths of one dataset's files have in common, such as emnist-letters."""
    folders = [
        name
        for name in file.relative_to(root).parts[:-1]
        if not is_idx(name) and not finding.split_of(name)
    ]
    words = finding.words(file.name)
    end = next(
        (i for i, word in enumerate(words) if finding.split_of(word) or finding.role_of(word)), 0
    )
    return (*folders, *words[:end])


def read_source(found: Files, origin: str, class_names: tuple[str, ...] = ()) -> Source:
    """Reads IDX files into a `Source` whose labels are classes."""
    arrays = {key: NamedArray(str(file), read_idx(file)) for key, file in found.items()}
    source = source_of(arrays, origin, class_names)
    return source if class_names else with_classes(source, "classes")
