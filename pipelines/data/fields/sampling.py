"""Continuing a prompt, one token at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .chat import render
from .tokenizer import TextError, Tokenizer

# A prompt is read in chunks of this many tokens, and the remainder one token at a time, so that
# only two sizes are compiled.
CHUNK = 32


@dataclass(frozen=True)
class Decoder:
    """A language model as generation uses it: a function that reads tokens into a KV cache."""

    context: int  # the most tokens that the cache holds
    empty_cache: Callable[[], Any]
    # (token ids [1, n], cache) -> (logits of the next token [1, vocabulary], cache)
    extend: Callable[[np.ndarray, Any], tuple[Any, Any]]


@dataclass(frozen=True)
class Sampling:
    """How each token is chosen. The host makes the draws, so they are the same on any device."""

    temperature: float = 0.8
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns each token's probability, after the temperature, then top-k, and then top-p."""
        order = np.argsort(-logits, kind="stable")[: self.top_k if self.temperature else 1]
        weights = np.exp((logits[order].astype(float) - logits.max()) / (self.temperature or 1))
        if self.top_p:
            weights[np.cumsum(weights) - weights >= self.top_p * weights.sum()] = 0
        chances = np.zeros(len(logits))
        chances[order] = weights / weights.sum()
        return chances


def prompt_ids(tokenizer: Tokenizer, prompt: str, context: int, chat: bool | None) -> list[int]:
    """Returns a prompt's tokens, formatted as in training. The result is never empty."""
    as_chat = tokenizer.is_for_chat if chat is None else chat
    if as_chat:
        message = {"role": "user", "content": prompt}
        ids = tokenizer.encode(render(tokenizer, [message], opens_answer=True))
    else:
        ids = tokenizer.start_ids + tokenizer.encode(prompt)
    if len(ids) > context:
        raise TextError(f"has {len(ids):,} tokens, and the model reads {context:,} at most")
    return ids or tokenizer.special_ids("bos_token") or [tokenizer.vocabulary.get("\n", 0)]


def generate_tokens(
    decoder: Decoder, tokenizer: Tokenizer, prompt: Sequence[int], count: int, sampling: Sampling
) -> Iterator[int]:
    """Yields up to `count` tokens, and stops before an end token.

    Each token is predicted from the last `context` tokens. Once the text is longer than that, the
    cache is filled again for every token.
    """
    tokens, random = list(prompt), np.random.RandomState(sampling.seed)
    cache, unread = decoder.empty_cache(), list(prompt)
    for _ in range(count):
        if len(tokens) > decoder.context:
            cache, unread = decoder.empty_cache(), tokens[-decoder.context :]
        while unread:
            size = CHUNK if len(unread) >= CHUNK else 1
            logits, cache = decoder.extend(np.array([unread[:size]], np.int32), cache)
            del unread[:size]
        token_logits = np.asarray(logits)[0, : tokenizer.size]  # an embedding may have spare rows
        if not np.isfinite(token_logits.max()):
            raise TextError("gives logits that are not finite")
        token = int(random.choice(len(token_logits), p=sampling.probabilities(token_logits)))
        if token in tokenizer.end_ids:
            return
        tokens.append(token)
        unread.append(token)
        yield token


def as_text(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterator[int]) -> Iterator[str]:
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
