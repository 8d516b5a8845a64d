"""Rendering a conversation as text with a model's chat template, as `transformers` does."""

import datetime
import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .messages import Message, Messages, Options
from .tokenizer import TextError, Tokenizer

_ANSWER_TAGS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")  # transformers' own addition
_MARK = "Zq{}qZ"  # stands for a piece of a conversation, in a text where it is easily found
_END_OF_REASONING = "</think>"


class Dropped(TextError):
    """The error for a part of a conversation that a template leaves out."""


@dataclass(frozen=True, eq=False)
class Chat:
    """A tokenizer's template, with all that it is given beside the messages."""

    tokenizer: Tokenizer
    options: Options = field(default_factory=dict)
    date: datetime.date | None = None  # what the template takes for today

    def render(self, messages: Messages, *, opens_answer: bool) -> str:
        """Returns the text. `opens_answer` appends the start of the assistant's turn."""
        if not self.tokenizer.chat_template:
            raise TextError("needs a chat template, and the tokenizer has none")
        if any(x["content"] is None for x in messages) and not self._takes_null:
            messages = [x | {"content": x["content"] or ""} for x in messages]
        return self._render(messages, opens_answer)

    def require_kept(self, messages: Messages, *, opens_answer: bool = False) -> None:
        """Refuses a conversation of which the template drops something.

        The template is given a copy with a mark in place of each piece. It may drop the reasoning
        of earlier answers, as it also does when the model is used.
        """
        pieces: dict[str, str] = {}

        def mark(what: str) -> str:
            pieces[text := _MARK.format(len(pieces))] = what
            return text

        last = None if opens_answer else len(messages) - 1
        marked = [_marked(x, mark, is_last=n == last) for n, x in enumerate(messages)]
        options = dict(self.options)
        if tools := options.get("tools"):
            options["tools"] = [_renamed(x, mark("the tools")) for x in tools]
        if documents := options.get("documents"):
            options["documents"] = [{"title": "", "text": mark("the documents")} for _ in documents]
        text = Chat(self.tokenizer, options, self.date).render(marked, opens_answer=opens_answer)
        if lost := dict.fromkeys(what for piece, what in pieces.items() if piece not in text):
            raise Dropped(f"has {' and '.join(lost)}, which the chat template drops")

    @functools.cached_property
    def closing(self) -> tuple[str, str]:
        """The special token that ends an answer, and the text after it. Either may be empty."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        try:
            after = Chat(self.tokenizer)._render(turns, False).partition(_MARK)[2]
        except TextError:
            return "", ""
        found = sorted((after.index(x), -len(x), x) for x in self.tokenizer.added if x in after)
        return (token := found[0][2], after.partition(token)[2]) if found else ("", "")

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a generated text. The template's need not be among the model's."""
        token = self.closing[0] if self.tokenizer.chat_template else ""
        return self.tokenizer.end_ids | ({self.tokenizer.added[token]} if token else set())

    @functools.cached_property
    def _takes_null(self) -> bool:
        """Whether the template expects a tool call's null content. Others fail, or print None."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
        answer = {"role": "assistant", "content": None, "tool_calls": [call]}
        try:
            text = Chat(self.tokenizer)._render([{"role": "user", "content": "?"}, answer], False)
        except TextError:
            return False
        return "None" not in text

    def _render(self, messages: Messages, opens_answer: bool) -> str:
        given = {"tools": None, "documents": None, **self.tokenizer.special_tokens, **self.options}
        given["strftime_now"] = (self.date or datetime.date.today()).strftime
        try:
            return _compile(self.tokenizer.chat_template).render(
                given, messages=messages, add_generation_prompt=opens_answer
            )
        except Exception as error:  # a template is a small program, which can fail in any way
            raise TextError(f"is refused by the chat template: {error}") from None


def without_reasoning(answer: str) -> str:
    """Returns an answer without the thoughts that a reasoning model writes before it."""
    return answer.rpartition(_END_OF_REASONING)[2].strip()


def _marked(message: Message, mark: Callable[[str], str], *, is_last: bool) -> Message:
    marked, role = dict(message), message["role"]
    if content := message["content"]:
        marked["content"] = mark(f"a message of the role {role}")
        if is_last and content.rpartition(_END_OF_REASONING)[0].replace("<think>", "").strip():
            thoughts = f"<think>\n{mark('reasoning')}\n{_END_OF_REASONING}"
            marked["content"] = f"{thoughts}\n\n{marked['content']}"
    for name in ("reasoning_content", "reasoning", "thinking", "refusal") if is_last else ():
        marked |= {name: mark(f'a "{name}"')} if message.get(name) else {}
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [_renamed(x, mark("tool calls")) for x in calls]
    return marked


def _renamed(tool: object, name: str) -> object:
    """Returns a tool or a call of one, with another name for its function."""
    if isinstance(tool, dict) and "function" in tool:
        return tool | {"function": _renamed(tool["function"], name)}
    return tool | {"name": name} if isinstance(tool, dict) else name


@functools.lru_cache(maxsize=4)
def _compile(template: str) -> Template:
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
