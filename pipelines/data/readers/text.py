"""Text and JSONL files as windows of tokens, each labelled with the tokens that follow."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from annotated_types import Ge, Le

from ropeway.errors import UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fields.text import Text
from ropeway.pipelines.data.fields.tokenizer import Tokenizer
from ropeway.pipelines.data.fields.tokens import IGNORED, Tokens
from ropeway.pipelines.data.fields.values import blocks
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.texts import tokenizer_files
from ropeway.pipelines.data.readers.texts.corpus import Corpus, tokenize_files
from ropeway.pipelines.data.readers.texts.documents import is_text_file
from ropeway.pipelines.data.readers.texts.windows import Windows, cut
from ropeway.pipelines.data.source import Examples, Source

_USUAL_CONTEXT, _LONGEST_CHOSEN_CONTEXT, _CONTEXT_STEP = 128, 1024, 16
_FEWEST_DOCUMENTS = 20  # with fewer, whole documents cannot make splits of about the right size
_MUCH_PADDING = 0.25
_JSONL_RECORD = re.compile(r'\{\s*"(text|prompt|messages)"\s*:')


def load(
    path: Path,
    tokenizer: str | None,
    context: Annotated[int, Ge(2), Le(2**20)] | None,
    split_by: Literal["auto", "position", "document"],
    encoding: str | None,
    trained_with: Schema | None = None,
) -> Source:
    """Reads a text or JSONL file, or a folder of them. No window spans two documents."""
    split_of_file, notes = _list_files(files.require(path))
    corpus = tokenize_files(
        list(split_of_file), _choose_tokenizer(tokenizer, trained_with), encoding
    )
    has_answers = corpus.kind != "text"
    context = context or _usual_context(corpus)
    _require_enough(path, corpus, context)

    starts, lengths, documents = cut(corpus.ends, context + 1, only_first=has_answers)
    labels = Windows(corpus.tokens, starts, lengths, context, are_labels=True)
    kept = np.arange(len(starts))
    if has_answers:
        kept = np.concatenate([x[(labels[x] != IGNORED).any(axis=1)] for x in blocks(labels)])
        notes += _report_long_examples(corpus, context, len(kept))
    if split_by == "auto":
        split_by = "document" if len(corpus.ends) >= _FEWEST_DOCUMENTS else "position"

    def examples(rows: np.ndarray) -> Examples:
        split_labels = replace(labels, starts=starts[rows], lengths=lengths[rows])
        windows = Examples(replace(split_labels, are_labels=False), split_labels)
        if split_by == "position":
            return replace(windows, times=np.arange(len(rows)))
        return replace(windows, groups=documents[rows])

    window_splits = np.array(list(split_of_file.values()))[corpus.files[documents[kept]]]
    splits = {
        name: examples(kept[window_splits == name])
        for name in dict.fromkeys(split_of_file.values())
    }
    if empty := [name for name, x in splits.items() if not len(x)]:
        raise UserError(f"The {empty[0]} files in {path} hold no text to learn from. Add some.")
    if (padding := 1 - (lengths[kept] - 1).mean() / context) > _MUCH_PADDING:
        notes.append(f"{padding:.0%} of the positions are padding, after a document's end.")
    _warn_of_surprises(path, corpus)
    used = replace(corpus.tokenizer, is_for_chat=corpus.kind == "messages")
    return Source(
        splits["train"],
        origin=str(path),
        notes=(_summary(corpus, split_by, len(splits)), *notes),
        task="language_model",
        vocabulary=used.size,
        schema=Schema((Text(tokenizer=used, length=context),), Tokens(vocabulary=used.size)),
    ).with_parts(splits)


def _list_files(path: Path) -> tuple[dict[Path, str], list[str]]:
    """Returns each file with its split, and a note on the files that are left out."""
    if not path.is_dir():
        return {path: "train"}, []
    found = list(map(Path, files.files_under(path)))
    tops = {file: file.relative_to(path).parts[0] for file in found if is_text_file(file.name)}
    if not tops:
        raise UserError(
            f"dataset.path={path} holds no .txt, .md or .jsonl file. Give a folder that does, or "
            "one file of any name."
        )
    others = [file.name for file in found if file not in tops]
    notes = [f"Other files are left out: {len(others):,}, such as {x}." for x in others[:1]]
    splits = {file: split for file, top in tops.items() if (split := files.split_of(top))}
    if len(splits) == len(tops) and "train" in splits.values():
        return splits, notes
    # A name such as "The Test of Time.txt" does not name a split, but "test.txt" does.
    if named := [x for x in tops.values() if x.partition(".")[0].lower() in files.SPLIT_WORDS]:
        stray = next((x for file, x in tops.items() if file not in splits), None)
        cause = f"{stray}, which names no split" if stray else "nothing named train"
        raise UserError(
            f"dataset.path={path} holds {named[0]}, and {cause}. Name every entry train, val or "
            "test, or none."
        )
    return dict.fromkeys(tops, "train"), notes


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
        return trained and replace(trained, is_for_chat=False)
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


def _usual_context(corpus: Corpus) -> int:
    if corpus.kind == "text":
        return _USUAL_CONTEXT
    longest = corpus.lengths.max(initial=2) - 1
    return min(_CONTEXT_STEP * math.ceil(longest / _CONTEXT_STEP), _LONGEST_CHOSEN_CONTEXT)


def _require_enough(path: Path, corpus: Corpus, context: int) -> None:
    if corpus.lengths.max(initial=0) < 2:
        raise UserError(f"dataset.path={path} holds no text. Give a file that does.")
    if corpus.kind == "text" and len(corpus.tokens) <= context:
        raise UserError(
            f"dataset.path={path} holds {len(corpus.tokens):,} tokens, and dataset.context="
            f"{context} needs {context + 1:,} for one window. Lower it, or give more text."
        )


def _report_long_examples(corpus: Corpus, context: int, kept: int) -> list[str]:
    """Warns of examples that are longer than the context, and returns a note on them."""
    lengths = corpus.lengths - 1
    fix = f"dataset.context={lengths.max()} would hold them all."
    if not kept:
        raise UserError(f"No answer begins within dataset.context={context} tokens. {fix}")
    if not (count := (lengths > context).sum()):
        return []
    terminal.warn(
        f"{count:,} of the {len(lengths):,} examples are cut off after dataset.context={context} "
        f"tokens, and {len(lengths) - kept:,} of those are left out, as no answer remains. {fix}"
    )
    return [f"{count:,} examples are cut off."]


def _warn_of_surprises(path: Path, corpus: Corpus) -> None:
    tokenizer = corpus.tokenizer
    if corpus.unknown:
        terminal.warn(f"{corpus.unknown:,} tokens stand for text that the tokenizer does not know.")
    if corpus.kind == "prompt and completion" and not tokenizer.special_ids("eos_token"):
        terminal.warn(
            "The tokenizer names no end token, so the model cannot learn where a completion ends. "
            'Put a tokenizer_config.json with its "eos_token" beside it.'
        )
    if corpus.kind == "text" and _JSONL_RECORD.search(tokenizer.decode(corpus.tokens[:32])):
        terminal.warn(f"{path} looks like JSONL, and is read as plain text. Name it .jsonl.")


def _summary(corpus: Corpus, split_by: str, given_splits: int) -> str:
    unit = "characters" if corpus.tokenizer.is_of_characters else "tokens"
    documents = f" in {len(corpus.ends):,} documents" if len(corpus.ends) > 1 else ""
    learnt = "" if corpus.kind == "text" else f" of {corpus.kind}, whose answers alone count"
    held_out = "The end is held out." if split_by == "position" else "Whole documents are held out."
    how = "The files' names give the splits." if given_splits > 1 else held_out
    return f"{len(corpus.tokens):,} {unit}{documents}{learnt}. {how}"
