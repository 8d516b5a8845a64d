"""Finding the encoding of a text file, in the same way for tables and for text."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import chardet

from ropeway.conf.schema import OneOrMore
from ropeway.errors import UserError

Encodings = Annotated[tuple[str, ...] | None, OneOrMore]  # one encoding, or those to choose among
# Unicode, and what Windows and Excel write in each part of the world.
_USUAL = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "gb18030", "big5", "cp932", "cp949"),
)
_SAMPLED_BYTES = 2**16
_BETWEEN_CELLS = rb'[\t\r\n,;"]'
_FROM_A_LETTER = re.compile(rb'[\x80-\xff][^\t\r\n,;"]*')
_DOUBTFUL = 0.02  # chardet's confidence, below which it was wrong in trials with small tables


def encoding_of(content: bytes, file: Path, allowed: Sequence[str] | None) -> str:
    """Returns the one encoding that is allowed, or the likeliest for a file's content or start."""
    if isinstance(allowed, str):
        return allowed
    if allowed and len(allowed) == 1:
        return allowed[0]
    content = content[:_SAMPLED_BYTES] if b"\0" in content[:100] else _telling_words(content)
    try:
        guesses = chardet.detect_all(
            content, True, include_encodings=allowed or _USUAL, compat_names=False
        )
    except ValueError as error:
        raise UserError(f"dataset.encoding is not understood: {error}.") from None
    # A word or two hardly tell Europe's encodings apart, and the western one is the commonest.
    found = max(guesses, key=lambda x: x["confidence"] * (2 if x["encoding"] == "cp1252" else 1))
    name = found["encoding"] or "utf-8"
    readings = {content.decode(x, "replace") for x in (name, "cp1252")}
    if found["confidence"] < _DOUBTFUL and len(readings) > 1:
        raise UserError(
            f"It is not clear how {file} is encoded. Save it as UTF-8, or set dataset.encoding, "
            "such as cp1252 for Western Europe or gb18030 for China."
        )
    return "utf-8" if name == "ascii" else name


def _telling_words(content: bytes) -> bytes:
    """Returns the first distinct cells or phrases that are not ASCII. Digits would drown them."""
    cells = (
        re.split(_BETWEEN_CELLS, content[max(0, x.start() - 20) : x.end()])[-1]
        for x in itertools.islice(_FROM_A_LETTER.finditer(content), 5000)
    )
    return b" ".join(dict.fromkeys(cells))
