"""Tokenizing files into one stream, which is cached on disk and memory-mapped."""

import datetime
import itertools
import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ropeway.disk_cache import Entry
from ropeway.errors import UserError
from ropeway.pipelines.data.fields.chat import Chat
from ropeway.pipelines.data.fields.field import from_json, to_json
from ropeway.pipelines.data.fields.messages import is_learnt, system_of
from ropeway.pipelines.data.fields.tokenizer import TextError, Tokenizer
from ropeway.pipelines.data.readers.files.finding import stamp
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.data.readers.texts.documents import Document, Kind, Reading
from ropeway.pipelines.data.readers.texts.sequences import (
    PLAIN_TEMPLATE,
    Encoder,
    with_plain_template,
)
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.system.hashes import digest

FORMAT = 6  # part of the cache's key, so a new format starts a new cache
_ANNOUNCED_BYTES = 2**25  # above this size, the user is told why there is a wait


@dataclass
class Findings:
    """What reading a corpus has shown."""

    kind: Kind = "text"
    documents: int = 0
    bad: int = 0  # rows that are left out, as they say that they should not be learnt
    divided: int = 0  # chats that became several sequences
    unknown: int = 0  # tokens that stand for text that the tokenizer does not know
    unused: list[str] = field(default_factory=list)  # the names of fields
    markers: list[int] = field(default_factory=list)  # the added tokens that occur


@dataclass(frozen=True, eq=False)
class Corpus:
    """Sequences of tokens, one after the other. Of a pair, the chosen one comes first."""

    tokens: np.ndarray  # int32, mapped from a file. A token that the loss skips is stored as ~id
    ends: np.ndarray  # [sequences]: the position after each one's last token
    files: np.ndarray  # [sequences]: the index of each one's file
    documents: np.ndarray  # [sequences]: the number of each one's document
    prompts: np.ndarray  # [sequences]: the number of the first document with its first prompt
    tokenizer: Tokenizer
    findings: Findings

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each sequence's number of tokens."""
        return np.diff(self.ends, prepend=0)


def tokenize_files(
    files: Sequence[Path], tokenizer: Tokenizer | None, reading: Reading, date: datetime.date | None
) -> Corpus:
    """Returns the files' tokens. If `tokenizer` is None, one is made from their characters."""
    stamps = [(str(file), stamp(file)) for file in files]

    def documents() -> Iterator[tuple[int, Document]]:
        return ((n, x) for n, file in enumerate(files) for x in reading.documents(file))

    def write(folder: Path) -> None:
        if (size := sum(facts[0] for _, facts in stamps if facts)) > _ANNOUNCED_BYTES:
            terminal.say(f"Tokenizing {size / 1e6:,.0f} MB of text, once.")
        used = tokenizer or _character_tokenizer(x for _, x in documents())
        first = itertools.islice(documents(), 1)
        if not used.chat_template and any(x.is_instruction for _, x in first):
            used = with_plain_template(used)
        _write_cache(folder, documents(), used, date)

    entry = Entry("text", (FORMAT, files[0], tokenizer, reading, date), stamps)
    return entry.fetch(write, _open_cache)


def _open_cache(folder: Path) -> Corpus:
    about = json.loads((folder / "about.json").read_text())
    ends, files, documents, prompts = (
        np.fromfile(folder / "documents.bin", np.int64).reshape(-1, 4).T
    )
    file = folder / "tokens.bin"
    tokens = np.memmap(file, np.int32, "r") if len(ends) else np.empty(0, np.int32)
    tokenizer = from_json(about.pop("tokenizer"))
    return Corpus(tokens, ends, files, documents, prompts, tokenizer, Findings(**about))


def _character_tokenizer(documents: Iterator[Document]) -> Tokenizer:
    characters: set[str] = set()
    count, has_answers = 0, False
    for document in documents:
        count, has_answers = count + 1, has_answers or document.kind != "text"
        for each in filter(None, [document, document.rejected]):
            contents = [x["content"] or "" for x in each.messages]
            for text in itertools.chain(each.texts, contents, [PLAIN_TEMPLATE] * bool(contents)):
                characters.update(text)
    # Half a surrogate pair is refused later, with its line.
    whole = (x for x in characters or " " if not "\ud800" <= x <= "\udfff")
    return tokenizer_files.of_characters(whole, has_end=count > 1 or has_answers)


def _write_cache(
    folder: Path,
    documents: Iterator[tuple[int, Document]],
    tokenizer: Tokenizer,
    date: datetime.date | None,
) -> None:
    encoder, tally, index, end = Encoder(tokenizer, date), _Tally(tokenizer), array("q"), 0
    with (folder / "tokens.bin").open("wb") as stream:
        for file, document in documents:
            if not tally.admits(document):
                continue
            ends = []
            try:
                for pieces in encoder.sequences(document):
                    for ids in pieces:
                        stream.write(array("i", ids))
                        tally.count(ids)
                        end += len(ids)
                    ends.append(end)
            except TextError as error:
                raise encoder.refusal(document, error) from None
            if end > (index[-4] if index else 0):
                numbers = tally.numbered(document, len(ends))
                index.extend(x for each in ends for x in (each, file, *numbers))
    (folder / "documents.bin").write_bytes(index)
    about = asdict(tally.findings) | {"tokenizer": to_json(tally.tokenizer)}
    (folder / "about.json").write_text(json.dumps(about))


class _Tally:
    """Gathers the `Findings`, and what all chats have in common."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.findings, self._tokenizer = Findings(), tokenizer
        self._unknown = {*tokenizer.special_ids("unk_token")} - tokenizer.end_ids
        self._unmet = {x for number in tokenizer.added.values() for x in (number, ~number)}
        self._first: Document | None = None
        self._system: str | None = None
        self._options: dict[str, object] = {}
        self._prompts: dict[str, int] = {}

    def admits(self, document: Document) -> bool:
        """Takes note of a document, and returns whether it is to be learnt."""
        found = self.findings
        found.unused += [name for name in document.unused if name not in found.unused]
        if document.is_bad:
            found.bad += 1
            return False
        if self._first is None:
            self._first, found.kind = document, document.kind
            self._system, self._options = system_of(document.messages), dict(document.options)
        if document.kind != found.kind:
            raise UserError(
                f"{document.place} has {document.kind}, and {self._first.place} has "
                f"{found.kind}. Give one kind."
            )
        self._system = self._system if self._system == system_of(document.messages) else None
        self._options = {k: x for k, x in self._options.items() if document.options.get(k) == x}
        return True

    def count(self, ids: list[int]) -> None:
        self.findings.unknown += sum(map(ids.count, self._unknown))
        for marker in {max(x, ~x) for x in self._unmet.intersection(ids)}:
            self._unmet -= {marker, ~marker}
            self.findings.markers.append(marker)

    def numbered(self, document: Document, sequences: int) -> tuple[int, int]:
        """Returns the document's number, and that of the first with the same first prompt."""
        number = self.findings.documents
        self.findings.documents += 1
        self.findings.divided += sequences > 1 and not document.rejected
        if document.kind == "text":
            return number, number
        answers = (n for n, x in enumerate(document.messages) if is_learnt(x))
        prompt = [*document.texts][:1], document.messages[: next(answers, 0)]
        return number, self._prompts.setdefault(digest(prompt), number)

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, with all that makes a prompt look like these documents."""
        if self.findings.kind != "messages":
            return self._tokenizer
        return replace(
            self._tokenizer,
            stop_ids=sorted(Chat(self._tokenizer).stop_ids),
            is_for_chat=True,
            system=self._system,
            options=json.dumps(self._options),
        )
