"""A file of prompts for a language model, with the answers that it may hold."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.messages import Messages, Options
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.readers.texts import records
from ropeway.pipelines.data.readers.texts.documents import Document, Reading

_TABLES = ".csv", ".tsv", ".xlsx", ".xls"


@dataclass(frozen=True)
class Prompt:
    """A text or a conversation to continue."""

    place: str  # for messages
    given: str | Messages
    options: Options = field(default_factory=dict)
    answer: str | None = None
    document: Document | None = None  # the whole row, if it has an answer


def read_prompts(path: Path, has_template: bool, ignored: tuple[str, ...]) -> list[Prompt]:
    """Reads rows in any form that training takes, or else a prompt from each line."""
    if finding.require(path, "input").is_dir() or {*_TABLES} & {x.lower() for x in path.suffixes}:
        raise UserError(
            f"input={path} is no file of prompts. Give JSON, JSONL or Parquet, or a text with one "
            "prompt on each line."
        )
    if not (prompts := [*_prompts(path, has_template, ignored)]):
        raise UserError(f"input={path} holds no prompt. Give a file that does.")
    return prompts


def _prompts(file: Path, has_template: bool, ignored: tuple[str, ...]) -> Iterator[Prompt]:
    if not records.has_rows(file):
        yield from (Prompt(place, line) for line, place in records.lines(file, None))
        return
    for row in Reading(ignored=ignored, purpose="prompts").documents(file):
        given, answer = _parted(row)
        if row.is_instruction and not has_template and len(given) == 1:
            given = row.messages[0]["content"]
        answer = None if row.is_bad else answer
        yield Prompt(row.place, given, row.options, answer, None if answer is None else row)


def _parted(row: Document) -> tuple[str | Messages, str | None]:
    """Returns a row's prompt, and its last answer if it ends with one in words."""
    if row.kind != "messages":
        prompt, answer = (*row.texts, None)[:2]
        return prompt or "", answer
    if (last := row.messages[-1])["role"] != "assistant":
        return row.messages, None
    return row.messages[:-1], None if last.get("tool_calls") else last["content"]
