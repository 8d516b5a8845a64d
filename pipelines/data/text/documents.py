"""The documents in text and JSONL files, read a piece at a time."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from bs4.dammit import EncodingDetector

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.text.chat import Messages

Kind = Literal["text", "prompt and completion", "messages"]
_PACKED = r"(\.(gz|bz2|xz|zip))?"
_JSONL = rf".*\.(jsonl?|ndjson){_PACKED}"
_IN_A_FOLDER = rf"(?!(readme|licen[cs]e)\.).*\.(txt|md|rst|jsonl|ndjson){_PACKED}"
_BLOCK = 2**20  # characters of a text file that are tokenized at once
_LONGEST_LINE = 2**26  # of JSONL
# Before a lone space between two words, where a cut does not change the tokens.
_LAST_GAP = re.compile(r"(?s).*\S(?= \S)")
_FORMS = '"text", or "prompt" and "completion", or "messages"'


@dataclass(frozen=True)
class Document:
    """A text file, or one line of JSONL."""

    place: str  # for a message
    kind: Kind
    texts: Iterable[str] = ()  # the pieces of a text, or a prompt and its completion
    messages: Messages = ()


def is_text_file(name: str) -> bool:
    """Returns whether a file in a folder is read, by its name."""
    return bool(re.fullmatch(_IN_A_FOLDER, name.lower()))


def documents(file: Path, encoding: str | None) -> Iterator[Document]:
    """Yields a file's documents. Each must be read before the next is asked for."""
    if re.fullmatch(_JSONL, file.name.lower()):
        for number, line in enumerate(_read(file, encoding, by_line=True), 1):
            if line.strip():
                yield _record(line, f"Line {number:,} of {file}")
    else:
        yield Document(str(file), "text", _between_words(_read(file, encoding, by_line=False)))


def _read(file: Path, encoding: str | None, *, by_line: bool) -> Iterator[str]:
    """Lines or blocks, with every kind of line ending as a line feed."""
    with files.unpacked(file) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding := encoding or _marked_encoding(stream))
            while piece := text.readline(_LONGEST_LINE) if by_line else text.read(_BLOCK):
                if "\0" in piece:
                    raise UnicodeError
                if len(piece) == _LONGEST_LINE:
                    raise UserError(f"{file} has a line of {_LONGEST_LINE:,} characters. Split it.")
                yield piece.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
        except UnicodeError:
            raise UserError(
                f"{file} is not text in {encoding}. Save it as UTF-8, or set dataset.encoding, "
                "such as cp1252."
            ) from None
        except LookupError:
            raise UserError(
                f"dataset.encoding={encoding} is unknown. Use one such as utf-8 or cp1252."
            ) from None


def _marked_encoding(stream: IO[bytes]) -> str:
    head = stream.peek(4)[:4]  # type: ignore[attr-defined]
    return EncodingDetector.strip_byte_order_mark(head)[1] or "utf-8"


def _between_words(blocks: Iterator[str]) -> Iterator[str]:
    rest = next(blocks, "")
    for block in blocks:
        end = gap.end() if (gap := _LAST_GAP.match(rest)) else len(rest)
        yield rest[:end]
        rest = rest[end:] + block
    yield rest


def _record(line: str, place: str) -> Document:
    if line.lstrip().startswith("["):
        raise UserError(f"{place} starts a JSON array. Save it as JSONL, with one object a line.")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.pos + 1}" if hasattr(error, "pos") else error  # type: ignore[union-attr]
        raise UserError(
            f"{place} is not valid JSON ({cause}). Each line must hold one whole object."
        ) from None
    fields = _by_lower_case(record)
    if "messages" in fields:
        return Document(place, "messages", messages=_messages(fields["messages"], place))
    names = ("prompt", "completion") if "completion" in fields else ("text",)
    if not fields.keys() >= {*names}:
        found = f"has {', '.join(fields)}" if fields else "is no object with fields"
        raise UserError(f"{place} {found[:200]}. It must have {_FORMS}.")
    for name in names:
        if not isinstance(fields[name], str):
            raise UserError(f'{place} has {json.dumps(fields[name])[:40]} as "{name}". Give text.')
    kind: Kind = "text" if names == ("text",) else "prompt and completion"
    return Document(place, kind, [fields[name] for name in names])


def _messages(given: Any, place: str) -> Messages:
    messages = list(map(_by_lower_case, given)) if isinstance(given, list) else [{}]
    if not all(isinstance(x.get(key), str) for x in messages for key in ("role", "content")):
        raise UserError(
            f'{place} must have "messages" as a list of objects, each with the texts "role" and '
            '"content". Correct it.'
        )
    messages = [x | {"role": x["role"].strip().lower()} for x in messages]
    if any(x.get("weight", 1) != 1 for x in messages):
        raise UserError(f'{place} gives a message a "weight", and all answers count. Remove it.')
    if not any(x["role"] == "assistant" for x in messages):
        raise UserError(
            f'{place} has no message with the role "assistant", so nothing to learn. Add one.'
        )
    return messages


def _by_lower_case(record: Any) -> dict[str, Any]:
    return {k.strip().lower(): x for k, x in record.items()} if isinstance(record, dict) else {}
