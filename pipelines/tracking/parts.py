"""An artifact that several processes store in parts, and that counts only once all are there."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

_PART = re.compile(r"(?P<whole>.*)\.shards_(?P<first>\d+)-(?P<last>\d+)_of_(?P<count>\d+)\.\w+")


def part_name(name: str, attempt: str, own: range, count: int) -> str:
    """Returns the name for some of an artifact's `count` shards.

    The `attempt` keeps them apart from the shards that an earlier start of the run has left.
    """
    path = PurePosixPath(name)
    return str(path.with_stem(f"{path.stem}.{attempt}.shards_{own[0]}-{own[-1]}_of_{count}"))


def grouped(names: Iterable[str]) -> list[list[str]]:
    """Returns the files of each artifact, in the order of their names and then of their shards."""
    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name in names:
        part = _PART.fullmatch(name)
        groups[part["whole"] if part else name].append((int(part["first"]) if part else 0, name))
    return [[name for _, name in sorted(groups[key])] for key in sorted(groups)]


def is_complete(files: list[str]) -> bool:
    """Returns whether one artifact's files hold all of its shards."""
    parts = list(filter(None, map(_PART.fullmatch, files)))
    held = sum(int(part["last"]) + 1 - int(part["first"]) for part in parts)
    return not parts or held == int(parts[0]["count"])
