"""The file names of a sharded artifact, of which each process stores one file."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

_SHARD_FILE = re.compile(
    r"(?P<stem>.*)\.shards_(?P<first>\d+)-(?P<last>\d+)_of_(?P<count>\d+)\.\w+"
)


def shard_file_name(name: str, attempt: str, own: range, count: int) -> str:
    """Returns the name of the file that holds the shards `own`, of an artifact's `count` shards.

    The `attempt` keeps the file apart from those that an earlier start of the run has left.
    """
    path = PurePosixPath(name)
    return str(path.with_stem(f"{path.stem}.{attempt}.shards_{own[0]}-{own[-1]}_of_{count}"))


def grouped(names: Iterable[str]) -> list[list[str]]:
    """Returns the files of each artifact, in the order of their names and then of their shards."""
    groups: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name in names:
        match = _SHARD_FILE.fullmatch(name)
        artifact, first_shard = (match["stem"], int(match["first"])) if match else (name, 0)
        groups[artifact].append((first_shard, name))
    return [[name for _, name in sorted(groups[key])] for key in sorted(groups)]


def is_complete(files: list[str]) -> bool:
    """Returns whether one artifact's files hold all of its shards."""
    matches = list(filter(None, map(_SHARD_FILE.fullmatch, files)))
    shards = sum(int(match["last"]) + 1 - int(match["first"]) for match in matches)
    return not matches or shards == int(matches[0]["count"])
