"""Rendering a conversation as text, with a model's chat template."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from .tokenizer import TextError, Tokenizer

Messages = Sequence[Mapping[str, Any]]  # each with a role and its content
_ANSWER_TAGS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")  # transformers' own addition


def render(tokenizer: Tokenizer, messages: Messages, *, opens_answer: bool) -> str:
    """Returns a conversation's text. `opens_answer` appends the start of the assistant's turn."""
    if not tokenizer.chat_template:
        raise TextError("needs a chat template, and the tokenizer has none")
    try:
        return _compile(tokenizer.chat_template).render(
            messages=messages, add_generation_prompt=opens_answer, **tokenizer.special_tokens
        )
    except Exception as error:  # a template is a small program, which can fail in any way
        raise TextError(f"is refused by the chat template: {error}") from None


def turns(tokenizer: Tokenizer, messages: Messages) -> list[str]:
    """Cuts a conversation's text into pieces that alternate between a prompt and an answer."""
    pieces, so_far = [], ""
    for end in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        for count, opens_answer in (end, True), (end + 1, False):
            text = render(tokenizer, messages[:count], opens_answer=opens_answer)
            if not text.startswith(so_far):
                raise TextError(
                    "cannot be cut into its answers, as the chat template rewrites earlier turns"
                )
            pieces.append(text.removeprefix(so_far))
            so_far = text
    return pieces


@functools.lru_cache(maxsize=4)
def _compile(template: str) -> Any:
    """Compiles a template with the options that `transformers` uses.

    The template is untrusted code, so it runs in a sandbox.
    """

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    as_blocks = _ANSWER_TAGS.sub(lambda x: x[1] + ("endif" if x[2] else "if true") + x[3], template)
    return sandbox.from_string(as_blocks)
