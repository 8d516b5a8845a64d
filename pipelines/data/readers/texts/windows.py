"""Cutting a token stream into windows, which are the inputs and labels of a language model."""

from dataclasses import dataclass

import numpy as np

from ropeway.pipelines.data.fields.tokens import IGNORED
from ropeway.pipelines.data.readers.texts.corpus import Corpus


@dataclass(frozen=True, eq=False)
class Windows:
    """An array [windows, context] that reads its rows from a corpus when they are asked for.

    For pairs, it is [pairs, context, 2], and `starts` and `lengths` are [pairs, 2].
    """

    tokens: np.ndarray  # as in `Corpus`
    starts: np.ndarray  # [windows]
    lengths: np.ndarray  # [windows]: up to context + 1, as the last token is only a label
    context: int
    are_labels: bool
    dtype = np.dtype(np.int32)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.starts), self.context, *self.starts.shape[1:]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        offsets = np.arange(self.context).reshape(-1, *[1] * (self.starts.ndim - 1))
        offsets += self.are_labels
        stored = np.asarray(self.tokens).take(self.starts[rows, None] + offsets, mode="clip")
        is_inside = offsets < self.lengths[rows, None]
        if self.are_labels:
            return np.where(is_inside & (stored >= 0), stored, IGNORED)
        return np.where(is_inside, np.maximum(stored, ~stored), 0)


def labels_of(corpus: Corpus, context: int, *, are_pairs: bool) -> tuple[Windows, np.ndarray]:
    """Returns the labels of a corpus's windows, and the sequence in which each window begins.

    A plain text gives as many windows as it fills, and anything with an answer gives one.
    """
    if are_pairs:
        starts = (corpus.ends - corpus.lengths).reshape(-1, 2)
        lengths = np.minimum(corpus.lengths, context + 1).reshape(-1, 2)
        sequences = 2 * np.arange(len(starts))
    else:
        has_answers = corpus.findings.kind != "text"
        starts, lengths, sequences = cut(corpus.ends, context + 1, only_first=has_answers)
    return Windows(corpus.tokens, starts, lengths, context, are_labels=True), sequences


def cut(ends: np.ndarray, size: int, *, only_first: bool) -> tuple[np.ndarray, ...]:
    """Cuts documents into windows of up to `size` tokens that do not overlap.

    Returns each window's start, length and document. A single leftover token makes no window. With
    `only_first`, each document gives only its first window.
    """
    lengths = np.diff(ends, prepend=0)
    counts = (lengths + size - 2) // size
    counts = np.minimum(counts, 1) if only_first else counts
    documents = np.repeat(np.arange(len(ends)), counts)
    within = np.arange(len(documents)) - (np.cumsum(counts) - counts)[documents]
    starts = (ends - lengths)[documents] + within * size
    return starts, np.minimum(ends[documents] - starts, size), documents
