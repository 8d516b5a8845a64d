"""Texts, instructions and chats as windows of tokens, each labelled with the tokens that follow."""

import datetime
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from annotated_types import Ge, Le

from ropeway.conf.schema import OneOrMore
from ropeway.errors import UserError
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.tokenizer import Tokenizer
from ropeway.pipelines.data.fields.tokens import IGNORED, Tokens
from ropeway.pipelines.data.fields.values import blocks
from ropeway.pipelines.data.fields.window import Window
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.data.readers.texts.corpus import Corpus, tokenize_files
from ropeway.pipelines.data.readers.texts.documents import Kind, Reading
from ropeway.pipelines.data.readers.texts.listing import list_files
from ropeway.pipelines.data.readers.texts.windows import labels_of
from ropeway.pipelines.data.source import Examples, Source
from ropeway.pipelines.reports import terminal
from ropeway.ranges import LabelKind

Length = Annotated[int, Ge(2), Le(2**20)]

_USUAL_CONTEXT, _CONTEXT_STEP = 128, 16
_FEWEST_DOCUMENTS = 20  # with fewer, whole documents cannot make splits of about the right size
_JSONL_RECORD = re.compile(r'\{\s*"(text|prompt|messages|conversations|instruction)"\s*:')


def load(
    path: Path,
    tokenizer: str | None,
    context: Length | None,
    split_by: Literal["auto", "position", "document"],
    encoding: str | None,
    max_context: Length | None = None,
    ignore_columns: Annotated[tuple[str, ...] | None, OneOrMore] = None,
    date: datetime.date | None = None,
    label_kind: LabelKind = "auto",
    infer_splits: bool = True,
    trained_with: Schema | None = None,
) -> Source:
    """Reads a file of text or of rows, or a folder of them. No window spans two documents."""
    split_of_file, notes = list_files(path, looks_below=infer_splits)
    chosen, are_pairs = _choose_tokenizer(tokenizer, trained_with), label_kind == "pairs"
    if chosen and not are_pairs:  # preferences refine a model, and leave its prompts as they were
        chosen = replace(chosen, is_for_chat=False, system=None, options="{}")
    is_dated = chosen and "strftime_now" in (chosen.chat_template or "")
    date = date or datetime.date.today() if is_dated else None
    reading = Reading(encoding, ignore_columns or (), "pairs" if are_pairs else "answers")
    corpus = tokenize_files(list(split_of_file), chosen, reading, date)
    found, used = corpus.findings, corpus.tokenizer
    if are_pairs and found.kind == "text" and found.documents:
        raise UserError(f'dataset.path={path} is plain text. Give rows of "chosen" and "rejected".')
    has_answers = found.kind != "text"
    limit = trained_with.language.limit if trained_with and trained_with.language else None
    context = context or _usual_context(corpus, [max_context, limit])
    _require_enough(path, corpus, context)

    labels, sequences = labels_of(corpus, context, are_pairs=are_pairs)
    kept, groups = np.arange(len(sequences)), corpus.documents[sequences]
    if has_answers:
        kept = np.concatenate([x[_have_answers(labels[x])] for x in blocks(labels)])
        notes += _report_long_examples(corpus, context, len(kept), 1 + are_pairs)
    if split_by == "auto":
        split_by = "document" if found.documents >= _FEWEST_DOCUMENTS else "position"
    by_prompt = _by_prompt(groups, corpus.prompts[sequences])
    are_grouped = infer_splits and split_by == "document" and (by_prompt != groups).any()
    groups = by_prompt if are_grouped else groups

    def examples(rows: np.ndarray) -> Examples:
        own = replace(labels, starts=labels.starts[rows], lengths=labels.lengths[rows])
        sizes = (own.lengths - 1).reshape(len(rows), 1 + are_pairs).sum(axis=1)
        windows = Examples(replace(own, are_labels=False), own, lengths=sizes)
        if split_by == "position":
            return replace(windows, times=groups[rows] if has_answers else np.arange(len(rows)))
        return replace(windows, groups=groups[rows])

    window_splits = np.array(list(split_of_file.values()))[corpus.files[sequences[kept]]]
    splits = {
        name: examples(kept[window_splits == name])
        for name in dict.fromkeys(split_of_file.values())
    }
    if empty := [name for name, x in splits.items() if not len(x)]:
        raise UserError(f"The {empty[0]} files in {path} hold no text to learn from. Add some.")
    _warn_of_surprises(path, corpus)
    text = Window(tokenizer=used, length=context, limit=limit if has_answers else None)
    return Source(
        splits["train"],
        origin=str(path),
        notes=(_summary(corpus, split_by, len(splits)), *_remarks(corpus), *notes),
        task="language_model",
        vocabulary=used.size,
        schema=Schema((text,), Tokens(vocabulary=used.size, markers=(*sorted(found.markers),))),
        inferred_order="rows with one prompt stay together" if are_grouped else "",
        settled={"date": date.isoformat()} if date else {},
    ).with_parts(splits)


def kind_of(path: str, encoding: str | None, ignored: tuple[str, ...]) -> Kind:
    """Returns what a path's first document is. A mistake is left for `load` to report."""
    with suppress(UserError, StopIteration):
        first = next(iter(list_files(Path(path).expanduser())[0]))
        return next(Reading(encoding, ignored, "prompts").documents(first)).kind
    return "text"


def _by_prompt(documents: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """Returns groups of the rows with one prompt, but for a prompt as common as "Hello"."""
    sizes = np.bincount(prompts)[prompts]
    return np.where(sizes <= max(_FEWEST_DOCUMENTS, len(prompts) / 20), prompts, documents)


def _choose_tokenizer(name: str | None, weights: Schema | None) -> Tokenizer | None:
    """Returns the tokenizer to use, or None to make one from the text's characters.

    Trained weights need their own vocabulary. A named tokenizer is accepted if it has that same
    vocabulary, and may then bring its own chat template.
    """
    trained = weights.language.tokenizer if weights and weights.language else None
    if weights and not trained and name in (None, "characters"):
        raise UserError(
            f"The trained model has no {tokenizer_files.DEFINITION}. "
            "Set dataset.tokenizer to the one that it was trained with."
        )
    if name is None:
        return trained
    given = None if name == "characters" else tokenizer_files.named(name)
    if trained is None:
        return given
    if given and given.vocabulary == trained.vocabulary:
        return replace(given, special_tokens=trained.special_tokens | given.special_tokens)
    if given is None and trained.is_of_characters:
        return trained
    raise UserError(
        f"dataset.tokenizer={name} does not have the {trained.size:,} tokens that the model was "
        "trained with. Unset it, and the model's own is used."
    )


def _usual_context(corpus: Corpus, limits: list[int | None]) -> int:
    longest = int(corpus.lengths.max(initial=2)) - 1
    fitted = _CONTEXT_STEP * math.ceil(longest / _CONTEXT_STEP)
    wanted = _USUAL_CONTEXT if corpus.findings.kind == "text" else fitted
    return min([wanted, *filter(None, limits)])


def _have_answers(labels: np.ndarray) -> np.ndarray:
    """Returns which windows have a label that counts. Both of a pair must."""
    return (labels != IGNORED).any(axis=1).reshape(len(labels), -1).all(axis=1)


def _require_enough(path: Path, corpus: Corpus, context: int) -> None:
    if corpus.lengths.max(initial=0) < 2:
        apart = ", but for rows that are marked as bad" * bool(corpus.findings.bad)
        raise UserError(f"dataset.path={path} holds no text{apart}. Give a file that does.")
    if corpus.findings.kind == "text" and len(corpus.tokens) <= context:
        raise UserError(
            f"dataset.path={path} holds {len(corpus.tokens):,} tokens, and dataset.context="
            f"{context} needs {context + 1:,} for one window. Lower it, or give more text."
        )


def _report_long_examples(corpus: Corpus, context: int, kept: int, each: int) -> list[str]:
    """Warns of examples that are longer than the context, and returns a note on them."""
    lengths = corpus.lengths.reshape(-1, each).max(axis=1) - 1
    fix = f"dataset.context={lengths.max()} would hold them all, if the model can."
    if not kept:
        raise UserError(f"No answer begins within dataset.context={context} tokens. {fix}")
    if not (count := (lengths > context).sum()):
        return []
    terminal.warn(
        f"{count:,} of the {len(lengths):,} examples are cut off after {context:,} tokens, and "
        f"{len(lengths) - kept:,} of those are left out, as no answer remains. {fix}"
    )
    return [f"{count:,} examples are cut off."]


def _remarks(corpus: Corpus) -> list[str]:
    found = corpus.findings
    remarks = []
    if found.unused:
        remarks.append(f"Unused fields: {', '.join(found.unused)[:300]}.")
    if found.bad:
        remarks.append(f"{found.bad:,} rows are left out, as they are marked as bad.")
    if found.divided:
        remarks.append(
            f"{found.divided:,} chats give several examples, as the template rewrites earlier "
            "answers."
        )
    if found.kind == "prompt and completion" and corpus.tokenizer.chat_template:
        remarks.append(
            'These prompts are plain texts, which unlike an "instruction" do not go through the '
            "chat template."
        )
    if found.kind == "messages" and corpus.tokenizer.system:
        remarks.append("All have one system message, which prompts get too.")
    return remarks


def _warn_of_surprises(path: Path, corpus: Corpus) -> None:
    found, tokenizer = corpus.findings, corpus.tokenizer
    if found.unknown:
        terminal.warn(f"{found.unknown:,} tokens stand for text that the tokenizer does not know.")
    if found.kind != "text" and not tokenizer.end_ids:
        terminal.warn(
            "The tokenizer names no end token, so the model cannot learn where a completion ends. "
            'Put a tokenizer_config.json with its "eos_token" beside it.'
        )
    if found.kind == "text" and _JSONL_RECORD.search(tokenizer.decode(corpus.tokens[:32])):
        terminal.warn(f"{path} looks like JSONL, and is read as plain text. Name it .jsonl.")


def _summary(corpus: Corpus, split_by: str, given_splits: int) -> str:
    unit = "characters" if corpus.tokenizer.is_of_characters else "tokens"
    found = corpus.findings
    documents = f" in {found.documents:,} documents" if found.documents > 1 else ""
    learnt = "" if found.kind == "text" else f" of {found.kind}, whose answers alone count"
    held_out = "The end is held out." if split_by == "position" else "Whole documents are held out."
    how = "The files' names give the splits." if given_splits > 1 else held_out
    return f"{len(corpus.tokens):,} {unit}{documents}{learnt}. {how}"
