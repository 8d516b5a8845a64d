"""A document's tokens, with a mark on those that the loss skips. Such a token is given as ~id."""

import datetime
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.chat import Chat, Dropped
from ropeway.pipelines.data.fields.messages import Message, is_learnt
from ropeway.pipelines.data.fields.tokenizer import TextError, Tokenizer
from ropeway.pipelines.data.readers.texts.documents import Document, shared_length

Pieces = Iterable[list[int]]  # one sequence, which for a large text is never in memory at once

# For instructions, if the tokenizer has no template of its own.
PLAIN_TEMPLATE = """\
{% for m in messages %}
{% if m.role == 'system' %}{{ m.content + '\n\n' }}
{%- elif m.role == 'user' %}{{ '### Instruction:\n' + m.content + '\n\n### Response:\n' }}
{%- elif m.role == 'assistant' %}{{ m.content + eos_token | default('') }}
{%- endif %}
{% endfor %}"""


def with_plain_template(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with `PLAIN_TEMPLATE`, which begins with any start token."""
    start = "{{ bos_token }}" * bool(tokenizer.start_ids)
    return replace(tokenizer, chat_template=start + PLAIN_TEMPLATE)


class Encoder:
    """Turns documents into sequences of tokens."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date | None) -> None:
        self._tokenizer, self._date = tokenizer, date
        self._turn_end, self._tail = (
            Chat(tokenizer).closing if tokenizer.chat_template else ("", "")
        )
        self._stops, self._end = Chat(tokenizer).stop_ids, tokenizer.special_ids("eos_token")

    def sequences(self, document: Document) -> Sequence[Pieces]:
        """Returns a document's sequences: one, a chat's several, or a chosen and a rejected one."""
        if not document.rejected:
            return self._sequences(document)
        pair = [self._sequences(x) for x in (document, document.rejected)]
        if [*map(len, pair)] != [1, 1]:
            raise TextError("must have one answer of the assistant on each side")
        return [*pair[0], *pair[1]]

    def refusal(self, document: Document, error: TextError) -> UserError:
        """Returns the message for a document that cannot be encoded."""
        fix = "Correct it."
        if isinstance(error, Dropped):
            fix = "Use a model or a dataset.tokenizer whose template has a place for that."
        elif document.kind == "messages" and not self._tokenizer.chat_template:
            fix = "Set dataset.tokenizer to a chat model's."
        return UserError(f"{document.place} {error}. {fix}")

    def _sequences(self, document: Document) -> Sequence[Pieces]:
        if document.kind == "messages":
            return [[self._with_spans(*x)] for x in self._renderings(document)]
        if document.kind == "text":
            return [self._text(document.texts)]
        return [[self._completion(*document.texts)]]

    def _text(self, texts: Iterable[str]) -> Pieces:
        last, tokenizer = list[int](), self._tokenizer
        for text in itertools.dropwhile(lambda x: not x.strip(), texts):
            ids = tokenizer.encode(text) if last else tokenizer.opened(text)
            last = ids or last
            yield ids
        if last and not self._is_closed(last):
            yield self._end

    def _completion(self, prompt: str, completion: str) -> list[int]:
        tokenizer = self._tokenizer
        before, whole = tokenizer.opened(prompt), tokenizer.opened(prompt + completion)
        # If a token would span both, the completion is tokenized alone, as it is in generation.
        is_apart = whole[: len(before)] == before
        answer = whole[len(before) :] if is_apart else tokenizer.encode(completion)
        # A completion's first token can only be learnt if another token comes before it.
        context = [~x for x in before or tokenizer.special_ids("bos_token")]
        return context + answer + ([] if self._is_closed(answer) else self._end)

    def _is_closed(self, ids: list[int]) -> bool:
        """Returns whether an end token comes last, apart from white space."""
        shown = (
            x for x in reversed(ids) if x in self._stops or self._tokenizer.decode([x]).strip()
        )
        return next(shown, None) in self._stops

    def _renderings(self, document: Document) -> Iterator[tuple[str, list[tuple[int, int]]]]:
        """Yields a chat's text, with the start and the end of each answer in it.

        Some templates rewrite an answer once another follows, as Qwen3's removes its reasoning. The
        chat then gives several texts, so that each answer is learnt as it would be generated.
        """
        chat = Chat(self._tokenizer, document.options, self._date)
        messages = list(map(self._without_end, document.messages))
        text, spans = "", list[tuple[int, int]]()
        for index in (n for n, x in enumerate(messages) if is_learnt(x)):
            chat.require_kept(messages[: index + 1])
            prompt = chat.render(messages[:index], opens_answer=True)
            longer = chat.render(messages[: index + 1], opens_answer=False)
            start = shared_length(prompt, longer)
            if start < len(prompt):  # only the opening of the answer may differ
                context = chat.render(messages[:index], opens_answer=False)
                if start < shared_length(prompt, context):
                    raise TextError(
                        "has no clear answer, as the chat template rewrites earlier turns"
                    )
            if spans and not longer.startswith(text[: spans[-1][1]]):
                yield text, spans
                spans = []
            text = longer
            spans.append((start, len(text.removesuffix(self._tail))))
        yield text, spans

    def _without_end(self, message: Message) -> Message:
        """Returns an answer without an end token of its own, since the template adds one."""
        content = message["content"]
        if self._turn_end and content and content.rstrip().endswith(self._turn_end):
            return message | {"content": content.rstrip().removesuffix(self._turn_end)}
        return message

    def _with_spans(self, text: str, spans: list[tuple[int, int]]) -> list[int]:
        ids = self._tokenizer.encode(text)
        marked = [~x for x in ids]
        for span in spans:
            start, end = (shared_length(ids, self._tokenizer.encode(text[:x])) for x in span)
            marked[start:end] = ids[start:end]
        # A template without any end token would leave the model no way to stop.
        return marked if self._turn_end or self._is_closed(ids) else marked + self._end
