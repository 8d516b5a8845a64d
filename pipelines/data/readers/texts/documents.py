"""What a file's rows mean: texts, completions, instructions, chats or preferences."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.messages import (
    Message,
    Messages,
    Options,
    as_messages,
    as_options,
    is_learnt,
    lower_case_keys,
    system_of,
)
from ropeway.pipelines.data.fields.tokenizer import TextError
from ropeway.pipelines.data.readers.texts import records

Kind = Literal["text", "prompt and completion", "messages"]
Purpose = Literal["answers", "pairs", "prompts"]  # what is wanted of each row

_CHATS = "messages", "conversations", "conversation"
_QUESTIONS, _ANSWERS = ("instruction", "question", "query"), ("output", "response", "answer")
_GIVENS = "input", "context"  # what a question is about
_PROMPTS = "prompt", *_QUESTIONS, *_GIVENS
_FOR_THE_TEMPLATE = (
    "system",
    "system_prompt",
    "history",
    "tools",
    "documents",
    "chat_template_kwargs",
)
_MEDIA = "image", "images", "audio", "audios", "video", "videos"
_VERDICTS = "label", "kto_tag"  # whether the answer is a good one
_FORMS = (
    '"text", "messages", "conversations", "instruction" and "output", or "prompt" and "completion"'
)


@dataclass(frozen=True)
class Document:
    """A text file, or one row."""

    place: str  # the file and any line number, for messages
    kind: Kind
    texts: Iterable[str] = ()  # the pieces of a text, or a prompt and its completion
    messages: Messages = ()
    options: Options = field(default_factory=dict)
    is_instruction: bool = False  # which, unlike a chat, can do without the model's own template
    rejected: "Document | None" = None  # the same prompt with a worse answer
    is_bad: bool = False  # whether the row says that it should not be learnt
    unused: tuple[str, ...] = ()  # the names of the row's other fields


@dataclass(frozen=True)
class Reading:
    """How files are read as documents."""

    encoding: str | None = None
    ignored: tuple[str, ...] = ()  # fields that are treated as absent
    purpose: Purpose = "answers"

    def documents(self, file: Path) -> Iterator[Document]:
        """Yields a file's documents. Each must be read before the next one is requested."""
        if not records.has_rows(file):
            yield Document(str(file), "text", records.blocks(file, self.encoding))
            return
        ignored = {name.lower() for name in self.ignored}
        for record, place in records.rows(file, self.encoding):
            fields = {k: x for k, x in lower_case_keys(record).items() if k not in ignored}
            if not (fields or isinstance(record, dict)):
                raise UserError(f"{place} is not an object with fields. It must have {_FORMS}.")
            try:
                yield _Row(place, fields).document(self.purpose)
            except TextError as error:
                raise UserError(f"{place} {error}. Correct it.") from None


@dataclass
class _Row:
    """A row's fields. Each is removed when it is used, so those that remain are unused."""

    place: str
    fields: dict[str, object]

    def document(self, purpose: Purpose) -> Document:
        names = [*self.fields]
        document = self._pair() if purpose == "pairs" else self._single(purpose)
        if document is None:
            wanted = '"chosen" and "rejected"' if purpose == "pairs" else _FORMS
            is_pair = purpose != "pairs" and {"chosen", "rejected"} <= {*names}
            fix = "Use experiment=dpo" if is_pair else f"It must have {wanted}"
            raise UserError(f"{self.place} has {', '.join(names)[:200] or 'no value'}. {fix}.")
        if document.kind == "text":
            return replace(document, unused=(*self.fields,))
        for name in (x for x in (*_MEDIA, *_FOR_THE_TEMPLATE) if self.fields.get(x)):
            raise self._refusal(name, "which the model would never see")
        is_without_answer = document.messages and not any(map(is_learnt, document.messages))
        if is_without_answer and purpose != "prompts":
            if all(x["role"] != "assistant" for x in document.messages):
                raise TextError('has no message with the role "assistant", so nothing to learn')
            return replace(document, is_bad=True)
        return replace(document, is_bad=self._is_bad(), unused=(*self.fields,))

    def _single(self, purpose: Purpose) -> Document | None:
        name = self._has(("completion", *_ANSWERS))
        if self._has(_CHATS) and not ("chosen" in self.fields and "messages" not in self.fields):
            chat = self._prompt(as_chat=True)
            is_open = name and chat.messages[-1]["role"] != "assistant"
            return self._joined(chat, self.fields.pop(name) if name and is_open else None)
        asked = self._has(_PROMPTS)
        if "text" in self.fields and not self._has(("instruction", "completion")):
            text = self._text("text")
            if asked and name and str(self.fields[asked]) not in text:
                raise self._refusal("text", f'and also "{asked}" and "{name}"', "Remove those")
            return Document(self.place, "text", [text])
        if asked and (name or purpose == "prompts"):
            answer = _with_messages_parsed(self.fields.pop(name)) if name else None
            as_chat = name in _ANSWERS or not isinstance(answer, str | None)
            return self._joined(self._prompt(as_chat=as_chat), answer)
        return Document(self.place, "text", [self._text("text")]) if "text" in self.fields else None

    def _pair(self) -> Document | None:
        if "rejected_response" in self.fields and (good := self._single("answers")):  # ms-swift's
            if not good.messages:
                return None
            prompt = replace(good, messages=good.messages[:-1])
            return self._paired(prompt, [good.messages[-1:], self.fields.pop("rejected_response")])
        if not self.fields.keys() >= {"chosen", "rejected"}:
            return None
        answers = [_with_messages_parsed(self.fields.pop(name)) for name in ("chosen", "rejected")]
        chosen, rejected = answers
        if isinstance(chosen, str) and isinstance(rejected, str):
            return self._pair_of_texts([chosen, rejected])
        return self._pair_of_chats(list(map(self._answer, answers)))

    def _pair_of_texts(self, answers: list[str]) -> Document:
        if self._has((*_CHATS, *_PROMPTS)):
            return self._paired(self._prompt(as_chat=False), answers)
        # Both begin with their prompt, which ends with a line, a colon or else a word.
        shared = answers[0][: shared_length(*answers)]
        end = max(shared.rfind(":"), shared.rfind("\n")) + 1 or max(shared.rfind(" "), 0)
        prompt = Document(self.place, "prompt and completion", [shared[:end]])
        return self._paired(prompt, [x[end:] for x in answers])

    def _pair_of_chats(self, answers: list[list[Message]]) -> Document:
        shared = answers[0][: shared_length(*(x[:-1] for x in answers))]
        has_own = isinstance(self.fields.get("prompt"), list) or (
            not shared and self._has((*_CHATS, *_PROMPTS))
        )
        prompt = self._prompt(as_chat=True) if has_own else self._chat(shared)
        if shared and prompt.messages[-len(shared) :] != shared:
            prompt = replace(prompt, messages=shared)
        return self._paired(prompt, [x[len(shared) :] for x in answers])

    def _paired(self, prompt: Document, answers: Sequence[object]) -> Document:
        chosen, rejected = (self._joined(prompt, x, counts_prompt=False) for x in answers)
        roles = {x.messages[len(prompt.messages)]["role"] for x in (chosen, rejected) if x.messages}
        if not (prompt.messages or any(prompt.texts)) or roles - {"assistant"}:
            raise TextError('has no "prompt", and its two answers do not begin with the same one')
        if prompt.messages and prompt.messages[-1]["role"] == "assistant":
            raise TextError("has a prompt that ends with an answer")
        return replace(chosen, rejected=rejected)

    def _prompt(self, *, as_chat: bool) -> Document:
        """Returns a document of what comes before the answer, or of a whole conversation."""
        if name := self._has(_CHATS):
            return self._chat(as_messages(self.fields.pop(name)))
        if isinstance(given := _with_messages_parsed(self.fields.get("prompt")), list):
            del self.fields["prompt"]
            return self._chat(as_messages(given))
        others = self._has((*_QUESTIONS, *_GIVENS)) or any(map(self.fields.get, _FOR_THE_TEMPLATE))
        if given is not None and not (as_chat or others):
            return Document(self.place, "prompt and completion", [self._text("prompt")])
        # Beside an instruction, a "prompt" is most often that instruction in someone's template.
        names = [x for x in _PROMPTS if x != "prompt" or not self._has(_QUESTIONS)]
        parts = dict.fromkeys(self._text(x) for x in names if x in self.fields)
        history = _texts_of_history(self.fields.pop("history", None) or [])
        texts = [*history, "\n".join(filter(None, parts))]
        turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
        return replace(self._chat(turns), is_instruction=True)

    def _chat(self, messages: Messages) -> Document:
        if name := self._has(("system", "system_prompt")):
            if (system := self._text(name)) and system_of(messages) not in (None, system):
                raise TextError(f'has a "{name}", and another system message')
            if system and system_of(messages) is None:
                messages = [{"role": "system", "content": system}, *messages]
        given = {x: self.fields.pop(x, None) for x in ("documents", "chat_template_kwargs")}
        given["tools"] = self.fields.pop("tools", self.fields.pop("functions", None))
        if "<tools>" in (system_of(messages) or ""):  # it lists them itself, as Hermes's data does
            given["tools"] = None
        if messages and messages[0]["role"] == "assistant":  # a greeting, which has no prompt
            messages = [messages[0] | {"weight": 0}, *messages[1:]]
        return Document(self.place, "messages", messages=messages, options=as_options(given))

    def _joined(self, prompt: Document, answer: object, *, counts_prompt: bool = True) -> Document:
        if answer is None:
            return prompt
        if prompt.kind != "messages":
            return replace(prompt, texts=[*prompt.texts, _as_text(answer, "its answer")])
        # An instruction's history is learnt too, and the earlier answers in a prompt are not.
        weight = {} if counts_prompt and prompt.is_instruction else {"weight": 0}
        earlier = [x | weight if x["role"] == "assistant" else x for x in prompt.messages]
        return replace(prompt, messages=[*earlier, *self._answer(answer)])

    def _answer(self, given: object) -> list[Message]:
        listed = given if isinstance(given, list) else [given]
        if listed and all(isinstance(x, dict) for x in listed):
            return as_messages(listed)
        return [{"role": "assistant", "content": _as_text(given, "its answer")}]

    def _is_bad(self) -> bool:
        verdicts = {name: str(self.fields.get(name)).strip().lower() for name in _VERDICTS}
        for name, verdict in verdicts.items():
            if verdict in ("0", "1", "-1", "0.0", "1.0", "good", "bad", "yes", "no"):
                raise self._refusal(name, "which may mark bad answers", "Write true or false")
            if verdict in ("true", "false"):
                del self.fields[name]
        if (weight := self.fields.pop("weight", 1)) not in (0, 1):
            raise self._refusal("weight", f"which is {weight!r} and not 0 or 1", "Correct it")
        return "false" in verdicts.values() or not weight

    def _has(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in self.fields), None)

    def _text(self, name: str) -> str:
        return _as_text(self.fields.pop(name), f'"{name}"')

    def _refusal(self, name: str, cause: str, fix: str = "Remove it") -> UserError:
        return UserError(
            f'{self.place} has a field "{name}", {cause}. {fix}, or add '
            f"dataset.ignore_columns={name}."
        )


def _with_messages_parsed(value: object) -> object:
    """Returns the messages that a text holds as JSON, and anything else as it is."""
    is_json = isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|from|content)"', value)
    with suppress(TextError):
        return as_messages(value) if is_json else value
    return value


def _texts_of_history(history: object) -> list[str]:
    """Returns the questions and the answers that came before an instruction, in turn."""

    def is_pair(turn: object) -> bool:
        return isinstance(turn, list) and [*map(type, turn)] == [str, str]

    if not (isinstance(history, list) and all(map(is_pair, history))):
        raise TextError('must have "history" as a list of pairs of a question and its answer')
    return [text for pair in history for text in pair]


def _as_text(value: object, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise TextError(f"has {json.dumps(value, default=str)[:40]} as {what}, which must be text")
    return str(value)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of what two sequences both begin with."""
    if first[: len(second)] == second[: len(first)]:
        return min(len(first), len(second))
    return next(n for n, x in enumerate(first) if x != second[n])
