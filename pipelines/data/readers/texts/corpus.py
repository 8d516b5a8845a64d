"""Tokenizing files into one stream, which is cached on disk and memory-mapped."""

import itertools
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ropeway.disk_cache import Entry
from ropeway.errors import UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.data.fields import chat
from ropeway.pipelines.data.fields.field import from_json, to_json
from ropeway.pipelines.data.fields.tokenizer import TextError, Tokenizer
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.data.readers.texts.documents import Document, Kind, documents

FORMAT = 4  # part of the cache's key, so a new format starts a new cache
_ANNOUNCED_BYTES = 2**25  # above this size, the user is told why there is a wait


@dataclass(frozen=True, eq=False)
class Corpus:
    """Every document's tokens, one document after the other."""

    tokens: np.ndarray  # int32, mapped from a file. A token that the loss skips is stored as ~id
    ends: np.ndarray  # [documents]: the position after each document's last token
    files: np.ndarray  # [documents]: the index of each document's file
    kind: Kind
    tokenizer: Tokenizer
    unknown: int  # how many tokens stand for text that the tokenizer does not know

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each document's number of tokens."""
        return np.diff(self.ends, prepend=0)


def tokenize_files(
    files: Sequence[Path], tokenizer: Tokenizer | None, encoding: str | None
) -> Corpus:
    """Returns the files' tokens. If `tokenizer` is None, one is made from their characters."""

    def write(folder: Path) -> None:
        _write_cache(folder, files, tokenizer or _character_tokenizer(files, encoding), encoding)

    entry = Entry("text", (FORMAT, files[0], tokenizer, encoding), list(map(_stamp, files)))
    return entry.fetch(write, _open_cache)


def _stamp(file: Path) -> tuple[object, ...]:
    try:
        facts = file.stat()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
    return str(file), facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _open_cache(folder: Path) -> Corpus:
    about = json.loads((folder / "about.json").read_text())
    ends, files = np.fromfile(folder / "documents.bin", np.int64).reshape(-1, 2).T
    file = folder / "tokens.bin"
    tokens = np.memmap(file, np.int32, "r") if len(ends) else np.empty(0, np.int32)
    tokenizer = from_json(about["tokenizer"])
    return Corpus(tokens, ends, files, about["kind"], tokenizer, about["unknown"])


def _character_tokenizer(files: Sequence[Path], encoding: str | None) -> Tokenizer:
    characters: set[str] = set()
    count, has_answers = 0, False
    for document in itertools.chain.from_iterable(documents(x, encoding) for x in files):
        count, has_answers = count + 1, has_answers or document.kind != "text"
        for text in document.texts:
            characters.update(text)
    # Half a surrogate pair is refused later, with its line.
    whole = (x for x in characters or " " if not "\ud800" <= x <= "\udfff")
    return tokenizer_files.of_characters(whole, has_end=count > 1 or has_answers)


def _write_cache(
    folder: Path, files: Sequence[Path], tokenizer: Tokenizer, encoding: str | None
) -> None:
    if (size := sum(file.stat().st_size for file in files)) > _ANNOUNCED_BYTES:
        terminal.say(f"Tokenizing {size / 1e6:,.0f} MB of text, once.")
    index, first, end, unknown = array("q"), None, 0, 0
    unknown_ids = {*tokenizer.special_ids("unk_token")} - tokenizer.end_ids
    with (folder / "tokens.bin").open("wb") as stream:
        for number, file in enumerate(files):
            for document in documents(file, encoding):
                first, start = first or document, end
                if document.kind != first.kind:
                    raise UserError(
                        f"{document.place} has {document.kind}, and {first.place} has "
                        f"{first.kind}. Give one kind."
                    )
                for ids in _tokens(document, tokenizer):
                    stream.write(array("i", ids))
                    end, unknown = end + len(ids), unknown + sum(map(ids.count, unknown_ids))
                if end > start:
                    index.extend([end, number])
    (folder / "documents.bin").write_bytes(index)
    about = {
        "kind": first.kind if first else "text",
        "unknown": unknown,
        "tokenizer": to_json(tokenizer),
    }
    (folder / "about.json").write_text(json.dumps(about))


def _tokens(document: Document, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields a document's tokens in pieces. A token that the loss skips is given as ~id."""
    start, end = tokenizer.start_ids, tokenizer.special_ids("eos_token")
    try:
        if document.kind == "messages":
            turns = _encode_pieces(chat.turns(tokenizer, document.messages), tokenizer)
            for context, answer in zip(turns, turns, strict=True):  # two at a time
                # What a template puts after an answer's end token is never generated.
                ends = [place + 1 for place, x in enumerate(answer) if x in tokenizer.end_ids]
                learnt = max(ends, default=len(answer))
                yield _masked(context) + answer[:learnt] + _masked(answer[learnt:])
        elif document.kind == "prompt and completion":
            prompt, completion = _encode_pieces(document.texts, tokenizer)
            # A completion's first token can only be learnt if another token comes before it.
            opening = start if start or prompt else tokenizer.special_ids("bos_token")
            yield _masked(opening + prompt) + completion + end
        elif first := next(texts := itertools.dropwhile(_is_blank, document.texts), None):
            yield start + tokenizer.encode(first)
            yield from map(tokenizer.encode, texts)
            yield end
    except TextError as error:
        has_no_template = document.kind == "messages" and not tokenizer.chat_template
        fix = "Set dataset.tokenizer to a chat model's." if has_no_template else "Correct it."
        raise UserError(f"{document.place} {error}. {fix}") from None


def _masked(ids: list[int]) -> list[int]:
    return [~x for x in ids]


def _is_blank(text: str) -> bool:
    return not text.strip()


def _encode_pieces(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields each piece's tokens, as they come out when the text so far is tokenized as a whole."""
    text, before = "", list[int]()
    for piece in pieces:
        whole = tokenizer.encode(text := text + piece)
        # If a token would span two pieces, this piece is tokenized alone, as it is in generation.
        yield whole[len(before) :] if whole[: len(before)] == before else tokenizer.encode(piece)
        before = whole
