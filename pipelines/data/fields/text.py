"""A text for each example, in one column or several, as one row of tokens."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Self

import numpy as np

from . import vocabulary
from .field import Field, Input, Selection
from .preprocessing import Preprocessing, Wish
from .tokenizer import Tokenizer
from .values import Indexable, Misfit, View, digests_of, evenly_spaced, whole

TEXT = "text"  # the name of a table's text among the model's inputs
_USUAL_LIMIT, _LENGTH_STEP = 256, 8  # in tokens
_LONGEST_TOKEN = 100  # in characters, so that a book in a cell is not tokenized to its end
_MEASURED_EXAMPLES, _TEXTS_AT_ONCE = 50_000, 4096
_NOTICEABLE, _MOST = 0.1, 0.5  # fractions of the texts that the tokenizer does not know
# Fewer than among numbers, as "?" and "#fail!" are things that people write.
_GAP = re.compile(r"NA|<NA>|NaT|\\N|(?i:n/a|nan|null)|#(N/A|NAME\?|(VALUE|REF|NUM|DIV/0)!)")
_ANOTHER_MODEL = "Set model.pretrained to a model for its language, or to false."


@dataclass(frozen=True, eq=False)
class Padded:
    """Rows of tokens, which are stored end to end and padded when they are indexed."""

    tokens: np.ndarray
    lengths: np.ndarray
    starts: np.ndarray
    shape: tuple[int, ...]
    padding: int
    dtype = np.dtype(np.int32)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        places = np.arange(self.shape[1])
        found = self.tokens.take(self.starts[rows, None] + places, mode="clip")
        return np.where(places < self.lengths[rows, None], found, self.padding)


@dataclass(frozen=True, kw_only=True)
class Text(Input):
    """Strings [examples, columns]. An example's are joined by the tokenizer's separator.

    A gap is an empty text. If an example is too long, its longest columns lose their ends.
    """

    name: str = TEXT
    columns: tuple[str, ...] = (TEXT,)
    tokenizer: Tokenizer | None = None
    length: int | None = None  # of a row of tokens
    limit: int = _USUAL_LIMIT  # of a length that is fitted to the data

    packages = ("tokenizers",)
    can_be_drawn = False

    @property
    def arrays(self) -> dict[str, Preprocessing]:
        if not (self.tokenizer and self.length):
            return {}
        return {self.name: Preprocessing.of_ids((self.tokenizer.size,), self.length)}

    @property
    def by_column(self) -> tuple[Field, ...]:
        return (self,) * len(self.columns)

    @property
    def model_arguments(self) -> dict[str, object]:
        tokenizer = self._fitted
        separators = tokenizer.markers.middle if len(self.columns) > 1 else []
        return {
            "text_name": self.name,
            "vocabulary_size": tokenizer.size,
            "padding_id": tokenizer.padding_id,
            "separator_id": separators[0] if separators else None,
        }

    @property
    def meaning(self) -> Mapping[str, object]:
        return {"tokens": self.tokenizer.vocabulary} if self.tokenizer else {}

    @property
    def extent(self) -> str:
        return f"up to {self.length} tokens"

    def describe(self) -> str:
        return f"tokens from a vocabulary of {self._fitted.size:,}"

    def column_rows(self) -> list[tuple[str, str, str]]:
        return [("text", name, "") for name in self.columns]

    def read(self, given: object) -> np.ndarray:
        """Reads a table's cells, one text, a list of texts, or a list of rows of texts."""
        if isinstance(given, Selection):
            given = [*zip(*map(given.table.items, given.indices), strict=True)]
        cells = np.array([given] if isinstance(given, str) else given, object)
        cells = cells[:, None] if cells.ndim == 1 else cells
        if cells.ndim != 2 or (cells.size and cells.shape[1] != len(self.columns)):
            wanted = f"the columns {', '.join(self.columns)}" if self.columns[1:] else "one text"
            raise Misfit(f"The model reads {wanted} for each example.")
        texts = ["" if _GAP.fullmatch(x) else x for x in map(_as_text, cells.flat)]
        return np.array(texts, object).reshape(-1, len(self.columns))

    def fit(self, values: Indexable, rows: np.ndarray, wish: Wish) -> Self:
        """Takes the tokenizer of any given weights, or else makes one, and fits the length."""
        like = wish.like if isinstance(wish.like, Text) else self
        if wish.is_final and like is not self:
            return replace(self, tokenizer=like.tokenizer, length=like.length, limit=like.limit)
        sample = values[evenly_spaced(rows, _MEASURED_EXAMPLES)]
        if not any(sample.flat):
            raise Misfit(
                f"Every training text in {', '.join(self.columns)} is empty. Check the data."
            )
        tokenizer = like.tokenizer or vocabulary.learnt_from(sample.flat)
        fitted = replace(self, tokenizer=tokenizer, length=wish.text_length or like.limit)
        if not wish.text_length:
            longest = max(len(tokens) for tokens, _ in fitted._tokenized(sample))
            fitted = replace(fitted, length=min(longest - longest % -_LENGTH_STEP, like.limit))
        if (
            like.tokenizer
            and (unknown := vocabulary.shares(tokenizer, sample.flat).unknown) > _MOST
        ):
            raise Misfit(
                f"The tokenizer has no token for {unknown:.0%} of the text. {_ANOTHER_MODEL}"
            )
        return replace(fitted, limit=like.limit)

    def encode(self, values: Indexable, read_by: Self) -> dict[str, Indexable]:
        rows = [np.array(tokens, np.int32) for tokens, _ in self._tokenized(whole(values))]
        lengths = np.array(list(map(len, rows)), np.int64)
        tokens, starts = np.concatenate([*rows, np.zeros(1, np.int32)]), lengths.cumsum() - lengths
        shape = len(rows), self.length or 0
        return {self.name: Padded(tokens, lengths, starts, shape, self._fitted.padding_id)}

    def comparable(self, values: Indexable) -> Indexable:
        return View(values, lambda texts: digests_of(texts)[:, None].view(np.uint8))

    def evidence(self, position: int) -> float:
        """A text counts as several words, or its copies would be their own measure of chance."""
        return 4

    def decode(self, values: np.ndarray) -> dict[str, object]:
        return dict(zip(self.columns, values, strict=True))

    def novelties(self, values: Indexable) -> list[str]:
        texts, found = whole(values), []
        if cut := sum(is_cut for _, is_cut in self._tokenized(texts)):
            found.append(
                f"{cut:,} of {len(texts):,} texts are cut off after {self.length:,} tokens. "
                "In training, dataset.text_length changes that."
            )
        if (share := sum(vocabulary.shares(self._fitted, texts.flat))) > _NOTICEABLE:
            found.append(
                f"The tokenizer does not know {share:.0%} of the text, or only letter by letter, "
                "so the model can make little of it."
            )
        return found

    @property
    def _fitted(self) -> Tokenizer:
        assert self.tokenizer
        return self.tokenizer

    def _tokenized(self, texts: np.ndarray) -> Iterator[tuple[list[int], bool]]:
        """Yields each example's tokens, and whether any were cut off."""
        tokenizer, count, length = self._fitted, len(self.columns), self.length or 0
        (start, middle, end), padding = tokenizer.markers, tokenizer.padding_id
        if (room := length - len(start + end) - (count - 1) * len(middle)) < count:
            raise Misfit(f"dataset.text_length={length} leaves no room for the text. Raise it.")
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            block = [x[: _LONGEST_TOKEN * length] for x in texts[first:][:_TEXTS_AT_ONCE].flat]
            # A text may spell the padding token, which the model would take for its end.
            pieces = ([x for x in ids if x != padding] for ids in tokenizer.encode_all(block))
            for own in zip(*[pieces] * count, strict=True):
                joined = [x for piece in _shortened(own, room) for x in (*middle, *piece)]
                yield start + joined[len(middle) :] + end, sum(map(len, own)) > room


def _shortened(pieces: Sequence[list[int]], room: int) -> list[list[int]]:
    """Gives each piece an equal share of the room, and the longer ones what the others leave."""
    kept = list(pieces)
    for done, index in enumerate(sorted(range(len(kept)), key=lambda x: len(kept[x]))):
        kept[index] = kept[index][: room // (len(kept) - done)]
        room -= len(kept[index])
    return kept


def _as_text(cell: object) -> str:
    """Returns a cell as the same text, whether a file, a DataFrame or a request held it."""
    if isinstance(cell, list | tuple | dict | np.ndarray):
        raise Misfit("A text is given as a list. Give one string in each cell.")
    if isinstance(cell, PurePath):
        raise Misfit(f"{cell} is a path, and the model reads strings. Give the files' folder.")
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    text = text.encode(errors="replace").decode().replace("\r\n", "\n").strip()
    return "" if cell is None else unicodedata.normalize("NFC", text)
