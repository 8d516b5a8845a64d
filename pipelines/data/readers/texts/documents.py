"""The documents in text and JSONL files, read a piece at a time."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.chat import Messages
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.decoding import encoding_of

Kind = Literal["text", "prompt and completion", "messages"]
_COMPRESSED = r"(\.(gz|bz2|xz|zip))?"
_JSONL = rf".*\.(jsonl?|ndjson){_COMPRESSED}"
_IN_A_FOLDER = rf"(?!(readme|licen[cs]e)\.).*\.(txt|md|rst|jsonl|ndjson){_COMPRESSED}"
_BLOCK = 2**20  # characters of a text file that are tokenized at once
_SAMPLED_BYTES = 2**18  # from which the encoding is found
_LONGEST_LINE = 2**26  # of JSONL
# Matches up to the last single space between two words. A cut there does not change the tokens.
_UP_TO_LAST_SPACE = re.compile(r"(?s).*\S(?= \S)")
_FORMS = '"text", or "prompt" and "completion", or "messages"'


@dataclass(frozen=True)
class Document:
    """A text file, or one line of JSONL."""

    place: str  # the file and any line number, for messages
    kind: Kind
    texts: Iterable[str] = ()  # the pieces of a text, or a prompt and its completion
    messages: Messages = ()


def is_text_file(name: str) -> bool:
    """Returns whether a file's name marks it as text to read, when a whole folder is given."""
    return bool(re.fullmatch(_IN_A_FOLDER, name.lower()))


def documents(file: Path, encoding: str | None) -> Iterator[Document]:
    """Yields a file's documents. Each must be read before the next one is requested."""
    if re.fullmatch(_JSONL, file.name.lower()):
        for number, line in enumerate(_read(file, encoding, by_line=True), 1):
            if line.strip():
                yield _parse_record(line, f"Line {number:,} of {file}")
    else:
        yield Document(str(file), "text", _between_words(_read(file, encoding, by_line=False)))


def _read(file: Path, encoding: str | None, *, by_line: bool) -> Iterator[str]:
    """Yields a file's lines or blocks, with every kind of line ending turned into a line feed."""
    with files.open_unpacked(file) as stream:
        # Whole lines, so that no character is cut in half.
        start = stream.read(_SAMPLED_BYTES) + stream.readline(_SAMPLED_BYTES)
    encoding = encoding_of(start, file, encoding)
    with files.open_unpacked(file) as stream:
        try:
            text = io.TextIOWrapper(stream, encoding)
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


def _between_words(blocks: Iterator[str]) -> Iterator[str]:
    """Yields the same text in blocks that end between two words, where that is possible."""
    rest = next(blocks, "")
    for block in blocks:
        end = match.end() if (match := _UP_TO_LAST_SPACE.match(rest)) else len(rest)
        yield rest[:end]
        rest = rest[end:] + block
    yield rest


def _parse_record(line: str, place: str) -> Document:
    if line.lstrip().startswith("["):
        raise UserError(f"{place} starts a JSON array. Save it as JSONL, with one object a line.")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.pos + 1}" if hasattr(error, "pos") else error  # type: ignore[union-attr]
        raise UserError(
            f"{place} is not valid JSON ({cause}). Each line must hold one whole object."
        ) from None
    fields = _with_lower_case_keys(record)
    if "messages" in fields:
        return Document(place, "messages", messages=_parse_messages(fields["messages"], place))
    names = ("prompt", "completion") if "completion" in fields else ("text",)
    if not fields.keys() >= {*names}:
        found = f"has {', '.join(fields)}" if fields else "is not an object with fields"
        raise UserError(f"{place} {found[:200]}. It must have {_FORMS}.")
    for name in names:
        if not isinstance(fields[name], str):
            raise UserError(f'{place} has {json.dumps(fields[name])[:40]} as "{name}". Give text.')
    kind: Kind = "text" if names == ("text",) else "prompt and completion"
    return Document(place, kind, [fields[name] for name in names])


def _parse_messages(given: Any, place: str) -> Messages:
    messages = list(map(_with_lower_case_keys, given)) if isinstance(given, list) else [{}]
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


def _with_lower_case_keys(record: Any) -> dict[str, Any]:
    return {k.strip().lower(): x for k, x in record.items()} if isinstance(record, dict) else {}
