"""Continuing prompts, one token at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .chat import Chat
from .messages import Messages, Options, system_of
from .tokenizer import TextError, Tokenizer

# A prompt is read in chunks of this many tokens, and the remainder one token at a time, so that
# only two sizes are compiled.
CHUNK = 32


@dataclass(frozen=True)
class Decoder:
    """A language model as generation uses it: a function that reads tokens into a KV cache."""

    context: int  # the most tokens that the cache holds
    empty_cache: Callable[[], Any]
    # (token ids [rows, n], cache) -> (logits of the next token [rows, vocabulary], cache)
    extend: Callable[[np.ndarray, Any], tuple[Any, Any]]
    rows: int = 1


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. The host makes the draws, so they are the same on any device."""

    temperature: float = 0.8
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int = 0

    @classmethod
    def of(cls, tokenizer: Tokenizer, **given: Any) -> Self:
        """Returns the model's own sampling, with those of the given settings that are not None."""
        return cls(**tokenizer.sampling | {name: x for name, x in given.items() if x is not None})

    def probabilities(self, logits: np.ndarray, earlier: Sequence[int] = ()) -> np.ndarray:
        """Returns each token's probability, after the penalty, the temperature, top-k and top-p."""
        logits, chances = logits.astype(float), np.zeros(len(logits))
        if penalty := self.repetition_penalty:
            repeated = np.unique(earlier).astype(int)
            logits[repeated] *= np.where(logits[repeated] < 0, penalty, 1 / penalty)
        if not self.temperature:
            chances[logits.argmax()] = 1
            return chances
        kept: slice | np.ndarray = slice(None)
        if self.top_k or self.top_p:
            kept = np.argsort(-logits, kind="stable")[: self.top_k or None]
        weights = np.exp((logits[kept] - logits.max()) / self.temperature)
        if self.top_p:
            weights[np.cumsum(weights) - weights >= self.top_p * weights.sum()] = 0
        chances[kept] = weights / weights.sum()
        return chances


@dataclass(frozen=True)
class Prompting:
    """How a model's prompts become tokens. By default, they look as they did in training."""

    tokenizer: Tokenizer
    context: int
    chat: bool | None = None  # whether a text is a user's message
    system: str | None = None  # it replaces a chat's own. An empty one leaves it to the template

    @property
    def is_chat(self) -> bool:
        return bool(self.tokenizer.is_for_chat or self.system) if self.chat is None else self.chat

    def ids(self, prompt: str | Messages, options: Options | None = None) -> list[int]:
        """Returns the tokens of a text, or of messages with their template's options."""
        tokenizer = self.tokenizer
        if isinstance(prompt, str) and not (self.is_chat or options):
            ids = tokenizer.opened(prompt)
        else:
            messages, chat = self.completed(prompt, options)
            chat.require_kept(messages, opens_answer=True)
            ids = tokenizer.encode(chat.render(messages, opens_answer=True))
        if len(ids) > self.context:
            raise TextError(
                f"has {len(ids):,} tokens, and the model reads {self.context:,} at most"
            )
        return ids or tokenizer.special_ids("bos_token") or [tokenizer.vocabulary.get("\n", 0)]

    def completed(self, prompt: str | Messages, options: Options | None) -> tuple[Messages, Chat]:
        """Returns a chat with its system message, and the template with its options."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        own = system_of(messages)
        system = next((x for x in (self.system, own) if x is not None), self.tokenizer.system)
        opening = [{"role": "system", "content": system}] if system or system == own == "" else []
        chat = Chat(self.tokenizer, {**json.loads(self.tokenizer.options), **(options or {})})
        return [*opening, *messages[own is not None :]], chat


def generate_tokens(
    decoder: Decoder, tokenizer: Tokenizer, prompt: Sequence[int], count: int, sampling: Sampling
) -> Iterator[int]:
    """Yields up to `count` tokens that continue one prompt, and stops before an end token."""
    return (token for _, token in generate_together(decoder, tokenizer, [prompt], count, sampling))


def generate_together(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    count: int,
    sampling: Sampling,
) -> Iterator[tuple[int, int]]:
    """Yields the index of a prompt and its next token. Each gets what it would get alone.

    All rows are at one position, so none needs padding: while some rows generate, those with longer
    prompts still read theirs. Each token is predicted from the last `context` tokens. Once the
    texts are longer than that, the cache is filled again for every token.
    """
    texts = {row: list(prompt) for row, prompt in enumerate(prompts)}  # those that go on
    randoms = [np.random.RandomState(sampling.seed) for _ in prompts]
    stops, cache, read = Chat(tokenizer).stop_ids, decoder.empty_cache(), 0
    while texts:
        if (known := min(map(len, texts.values()))) > decoder.context:
            cache, read = decoder.empty_cache(), known - decoder.context
        while read < known:
            tokens = np.zeros((decoder.rows, CHUNK if known - read >= CHUNK else 1), np.int32)
            tokens[[*texts]] = [text[read : read + tokens.shape[1]] for text in texts.values()]
            logits, cache = decoder.extend(tokens, cache)
            read += tokens.shape[1]
        logits = np.asarray(logits)[:, : tokenizer.size]  # an embedding may have spare rows
        for row in [row for row, text in texts.items() if len(text) == known]:
            if not np.isfinite(logits[row].max()):
                raise TextError("gives logits that are not finite")
            chances = sampling.probabilities(logits[row], texts[row])
            texts[row].append(token := int(randoms[row].choice(len(chances), p=chances)))
            if token not in stops:
                yield row, token
            if token in stops or len(texts[row]) == len(prompts[row]) + count:
                del texts[row]


def as_text(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yields the tokens' text as it becomes certain: a character may span several tokens."""
    ids = list(prompt)  # a token's text may depend on the tokens before it
    shown = len(text := tokenizer.decode(ids))
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text[shown:]
            shown = len(text)
    yield text[shown:]
