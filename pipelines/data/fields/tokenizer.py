"""A tokenizer, with the special tokens and the chat template that a model needs."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple


class TextError(ValueError):
    """The error for text that a model cannot read.

    Its message has no subject, as in "has 600 tokens", so that the caller can say which text it is.
    """


class Markers(NamedTuple):
    """The ids that a tokenizer puts before a pair of texts, between them and after them."""

    start: list[int]
    middle: list[int]
    end: list[int]


@dataclass(frozen=True, repr=False)
class Tokenizer:
    """A Hugging Face tokenizer as plain values, so that it can be stored with the weights."""

    definition: str  # the content of tokenizer.json
    special_tokens: dict[str, str] = field(default_factory=dict)  # by role, such as eos_token
    stop_ids: Sequence[int] = ()  # tokens that end a generated text, besides `eos_token`
    chat_template: str | None = None
    is_for_chat: bool = False  # whether the model's prompts go into that template
    # What every training example gave the template, and so a prompt does by default.
    system: str | None = None
    options: str = "{}"  # such as the tools, in JSON
    sampling: dict[str, Any] = field(default_factory=dict)  # the publisher's, as for `Sampling`

    def __repr__(self) -> str:
        return f"Tokenizer({self._sha256})"

    @cached_property
    def _sha256(self) -> str:
        return hashlib.sha256(json.dumps(self.__getstate__(), sort_keys=True).encode()).hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def _library(self) -> Any:
        import tokenizers

        loaded: Any = tokenizers.Tokenizer.from_str(self.definition)
        # `tokenizers` must compile from version 1 on, but `transformers` installs an older one.
        return loaded.compile() if hasattr(loaded, "compile") else loaded

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self._library.get_vocab()

    @cached_property
    def size(self) -> int:
        """The number of token ids: the largest id, plus one."""
        return max(self.vocabulary.values()) + 1

    @cached_property
    def is_of_characters(self) -> bool:
        """Whether each character is one token."""
        definition = json.loads(self.definition)
        is_plain = not (definition.get("normalizer") or definition.get("pre_tokenizer"))
        return is_plain and definition["model"].get("merges") == []

    @cached_property
    def added(self) -> dict[str, int]:
        """The ids of the tokens that are markup, such as `<|im_start|>`."""
        tokens = json.loads(self.definition).get("added_tokens") or ()
        return {x["content"]: x["id"] for x in tokens if x["content"].strip()}

    @cached_property
    def start_ids(self) -> list[int]:
        """The ids that the tokenizer puts before every text, such as Llama's start token."""
        plain, marked = (self._library.encode("a", add_special_tokens=x).ids for x in (False, True))
        return marked[: marked.index(plain[0])] if plain else []

    @cached_property
    def markers(self) -> Markers:
        (word,), (pair,) = self.encode_all(["a"]), self._library.encode_batch([("a", "a")])
        first = pair.ids.index(word[0])
        second = pair.ids.index(word[0], first + len(word))
        ids = pair.ids
        return Markers(ids[:first], ids[first + len(word) : second], ids[second + len(word) :])

    @property
    def padding_id(self) -> int:
        return next(iter(self.special_ids("pad_token")), 0)

    def special_ids(self, role: str) -> list[int]:
        """Returns a list with the id of the token that has a role such as `eos_token`, if any."""
        token = self.special_tokens.get(role)
        return [self.vocabulary[token]] if token in self.vocabulary else []

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The ids of all the tokens that end a generated text."""
        return frozenset([*self.stop_ids, *self.special_ids("eos_token")])

    def encode(self, text: str) -> list[int]:
        """Returns a text's tokens, without any start or end token."""
        # The library would silently drop an unknown character.
        if self.is_of_characters and (unknown := {*text} - self.vocabulary.keys()):
            raise TextError(f"has the character {min(unknown)!r}, which the model has never seen")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TextError(
                f"has {text[error.start]!r}, which is not a Unicode character"
            ) from None
        return self._library.encode(text, add_special_tokens=False).ids

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """Returns the tokens of many texts, on all cores, without any start or end token."""
        return [x.ids for x in self._library.encode_batch(texts, add_special_tokens=False)]

    def opened(self, text: str) -> list[int]:
        """Returns a text's tokens after the `start_ids`, unless it begins with those itself."""
        ids, start = self.encode(text), self.start_ids
        return ids if ids[: len(start)] == start else start + ids

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of some tokens, including any special tokens."""
        return self._library.decode([*map(int, ids)], skip_special_tokens=False)
