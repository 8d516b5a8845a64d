"""A window of a corpus, as a fixed number of tokens that a language model continues."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .field import Input
from .preprocessing import Preprocessing, Wish
from .tokenizer import TextError, Tokenizer
from .values import Indexable, Misfit


@dataclass(frozen=True, kw_only=True)
class Window(Input):
    """A row of token ids. A shorter text is padded with 0 at its end."""

    tokenizer: Tokenizer
    length: int
    limit: int | None = None  # the model's context, if other data may have longer rows

    packages = ("tokenizers",)

    @property
    def arrays(self) -> dict[str, Preprocessing]:
        return {self.name: Preprocessing.of_ids((self.tokenizer.size,), self.length)}

    @property
    def extent(self) -> str:
        return f"windows of {self.length} tokens"

    @property
    def meaning(self) -> Mapping[str, object]:
        return {"tokens": self.tokenizer.vocabulary}

    def fit(self, values: Indexable, rows: np.ndarray, wish: Wish) -> Self:
        """Returns the field unchanged, since the text could not be read without its tokenizer."""
        if self.arrays[self.name].fit(values, rows, wish).kind != "tokens":
            raise Misfit("dataset.input_kind does not apply to a text's tokens. Unset it.")
        return self

    def read(self, given: Any) -> Indexable:
        """Reads texts, or rows of token ids."""
        is_list = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1
        if is_list and all(isinstance(x, str) for x in given):
            given = [self._padded(number, text) for number, text in enumerate(given, 1)]
        return self.arrays[self.name].conformed(given)

    def _padded(self, number: int, text: str) -> list[int]:
        try:
            ids = self.tokenizer.opened(text)
        except TextError as error:
            raise Misfit(f"Text {number} {error}.") from None
        if len(ids) > self.length:
            raise Misfit(
                f"Text {number} has {len(ids):,} tokens, and the model reads {self.length:,}."
            )
        return ids + [0] * (self.length - len(ids))
