"""Finding the files of a corpus, and the split of each."""

import re
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.readers.texts.records import COMPRESSED, has_rows

_IN_A_FOLDER = rf"(?!(readme|licen[cs]e)\.).*\.(txt|md|rst|jsonl|ndjson){COMPRESSED}"
_ABOUT_A_DATASET = r"(dataset_(infos?|dict)|state|metadata|config)\.json"


def list_files(path: Path, *, looks_below: bool = True) -> tuple[dict[Path, str], list[str]]:
    """Returns each file with its split, and a note on the files that are left out."""
    if not finding.require(path).is_dir():
        return {path: "train"}, []
    found = list(map(Path, finding.files_under(path)))
    parts = {file: file.relative_to(path).parts for file in _readable_among(found)}
    tops = {file: _entry(x) if looks_below else x[0] for file, x in parts.items()}
    if not tops:
        raise UserError(
            f"dataset.path={path} holds no .txt, .md, .json, .jsonl or .parquet file. Give a "
            "folder that does, or one file of any name."
        )
    others = [file.name for file in found if file not in tops]
    notes = [f"Other files are left out: {len(others):,}, such as {x}." for x in others[:1]]
    splits = {file: split for file, top in tops.items() if (split := finding.split_of(top))}
    if len(splits) == len(tops) and "train" in splits.values():
        return splits, notes
    if named := [*filter(_is_a_split, tops.values())]:
        stray = next((x for file, x in tops.items() if file not in splits), None)
        cause = f"{stray}, which names no split" if stray else "nothing named train"
        raise UserError(
            f"dataset.path={path} holds {named[0]}, and {cause}. Name every entry train, val or "
            "test, or none."
        )
    return dict.fromkeys(tops, "train"), notes


def _readable_among(found: list[Path]) -> list[Path]:
    """Returns those of a folder's files that hold its data.

    JSON beside texts is most often a description of them, so there it must name a split.
    """
    texts = {x for x in found if re.fullmatch(_IN_A_FOLDER, x.name.lower())}

    def counts(file: Path) -> bool:
        is_data = has_rows(file) and not re.fullmatch(_ABOUT_A_DATASET, file.name)
        return is_data and (not texts or file.name.lower().partition(".")[0] in finding.SPLIT_WORDS)

    return [x for x in found if x in texts or counts(x)]


def _entry(parts: tuple[str, ...]) -> str:
    """Returns the part of a path that may give its split, as in data/test-00000.parquet."""
    return parts[0] if finding.split_of(parts[0]) else next(filter(_is_a_split, parts), parts[0])


def _is_a_split(name: str) -> bool:
    """A name such as "The Test of Time.txt" does not name a split, but "test.txt" does."""
    return re.split(r"\.|-\d", name)[0].lower() in finding.SPLIT_WORDS
