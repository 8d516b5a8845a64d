"""A tokenizer, with all that a model needs to know of it."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


class TextError(ValueError):
    """The error for text that a model cannot read. Its message continues a sentence about it."""


@dataclass(frozen=True, repr=False)
class Tokenizer:
    """A Hugging Face tokenizer as plain values, so that it can be stored with the weights."""

    definition: str  # the content of tokenizer.json
    special_tokens: dict[str, str] = field(default_factory=dict)  # by role, such as eos_token
    stop_ids: Sequence[int] = ()  # that end a generated text, beside the end token
    chat_template: str | None = None
    is_for_chat: bool = False  # whether the model's prompts go into that template

    def __repr__(self) -> str:
        values = self.special_tokens, [*self.stop_ids], self.chat_template, self.is_for_chat
        content = json.dumps([self.definition, *values], sort_keys=True)
        return f"Tokenizer({hashlib.sha256(content.encode()).hexdigest()})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def _library(self) -> Any:
        import tokenizers

        loaded: Any = tokenizers.Tokenizer.from_str(self.definition)
        # From version 1 on, it must be compiled. transformers still installs an earlier one.
        return loaded.compile() if hasattr(loaded, "compile") else loaded

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self._library.get_vocab()

    @cached_property
    def size(self) -> int:
        return max(self.vocabulary.values()) + 1

    @cached_property
    def is_of_characters(self) -> bool:
        parts = json.loads(self.definition)
        is_plain = not (parts.get("normalizer") or parts.get("pre_tokenizer"))
        return is_plain and parts["model"].get("merges") == []

    @cached_property
    def start_ids(self) -> list[int]:
        """What the tokenizer puts before every text, such as Llama's start token."""
        plain, marked = (self._library.encode("a", add_special_tokens=x).ids for x in (False, True))
        return marked[: marked.index(plain[0])] if plain else []

    def special_ids(self, role: str) -> list[int]:
        """The id of the token with a role such as `eos_token`, in a list that is empty for none."""
        token = self.special_tokens.get(role)
        return [self.vocabulary[token]] if token in self.vocabulary else []

    @cached_property
    def end_ids(self) -> frozenset[int]:
        return frozenset([*self.stop_ids, *self.special_ids("eos_token")])

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, without any start or end token."""
        # The library would leave such a character out without a word.
        if self.is_of_characters and (unknown := {*text} - self.vocabulary.keys()):
            raise TextError(f"has the character {min(unknown)!r}, which the model has never seen")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TextError(f"has {text[error.start]!r}, which is no Unicode character") from None
        return self._library.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        return self._library.decode([*map(int, ids)], skip_special_tokens=False)
