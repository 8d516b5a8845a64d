"""Finding the encoding of a text file, in the same way for tables and for text."""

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
_DOUBTFUL = 0.02  # chardet's confidence, below which it was wrong in trials with small tables


def encoding_of(content: bytes, file: Path, allowed: Sequence[str] | None) -> str:
    """Returns the one encoding that is allowed, or the likeliest for a file's content or start."""
    if isinstance(allowed, str):
        return allowed
    if allowed and len(allowed) == 1:
        return allowed[0]
    try:
        found = chardet.detect(
            content,
            max_bytes=len(content) + 1,
            include_encodings=allowed or _USUAL,
            compat_names=False,
        )
    except ValueError as error:
        raise UserError(f"dataset.encoding is not understood: {error}.") from None
    name = found["encoding"] or "utf-8"
    if (
        found["confidence"] < _DOUBTFUL
        and len({content.decode(x, "replace") for x in (name, "cp1252")}) > 1
    ):
        raise UserError(
            f"It is not clear how {file} is encoded. Save it as UTF-8, or set dataset.encoding, "
            "such as cp1252 for Western Europe or gb18030 for China."
        )
    return "utf-8" if name == "ascii" else name
