"""Finding the image files that a table's column names."""

import functools
import os
import re
from collections import defaultdict
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.table import Table
from ropeway.pipelines.data.readers.files import finding

_TRIED_NAMES, _SEARCHED_DEPTH = 20, 2
_OF_MASKS = re.compile(r"(?i)mask|label|annot|segm|ground.?truth")


def paths_in(table: Table, column: int, notes: list[str]) -> list[str]:
    """Returns the image file that each of a column's cells names.

    A cell is a path from the table's folder. If most are not, each is looked for below that folder,
    with or without its suffix.
    """
    table.require_filled(column, na_is_value=True)
    base = os.path.normpath(table.file.parent / table.folder)
    texts = (x.replace("\\", "/") for x in table.texts(column))
    names = [os.path.normpath(os.path.expanduser(x)) for x in texts]  # noqa: PTH111
    paths = [os.path.normpath(f"{base}/{name}") if name[0] != "/" else name for name in names]
    tried = paths[:: -(-len(paths) // _TRIED_NAMES)]
    if 2 * sum(map(os.path.isfile, tried)) > len(tried):
        return paths
    by_name = defaultdict[str, list[str]](list)
    below = finding.files_under(Path(base), _SEARCHED_DEPTH + names[0].count("/"))
    first_folder = Path(paths[0]).parent
    beside = finding.files_under(first_folder, 0) if first_folder.is_dir() else ()
    for path in filter(finding.is_image, {*below, *beside}):
        for key in (name := path.rpartition("/")[2]), name.rpartition(".")[0]:
            by_name[key].append(path)
    split = finding.split_of(table.file.name)

    @functools.cache
    def rank(folder: str) -> int:
        """Returns 2 for a folder of the table's own split, and 0 for one that cannot be meant."""
        folder = folder.removeprefix(base)
        is_for_training = (split, finding.split_of(folder)) == ("test", "train")
        if is_for_training or _OF_MASKS.search(folder):
            return 0
        return 2 if split and finding.split_of(folder) == split else 1

    def found(name: str, direct: str) -> str | None:
        ends = f"/{name.lstrip('./')}", direct
        alike = by_name.get(name.rpartition("/")[2], ())
        alike = [x for x in alike if x.endswith(ends) or x.rpartition(".")[0].endswith(ends)]
        ranks = {
            x: 3 if direct == x.rpartition(".")[0] else rank(x.rpartition("/")[0]) for x in alike
        }
        best = sorted(x for x, value in ranks.items() if value == max(1, *ranks.values()))
        if len(best) > 1:
            raise UserError(
                f"{name} in {table.file} may be {best[0]} or {best[1]}. Write the folder and the "
                "suffix into each cell."
            )
        return best[0] if best else None

    located = list(map(found, names, paths))
    if not (folders := sorted({Path(x).parent.name for x in filter(None, located)})):
        fix = f"Give paths that start from {base}, such as ../images/1.jpg."
        raise table.cell_error(0, column, f", which is no image file. {fix}")
    notes.append(f"The images of {table.file.name} are in {', '.join(folders[:5])}.")
    return [x or path for x, path in zip(located, paths, strict=True)]
