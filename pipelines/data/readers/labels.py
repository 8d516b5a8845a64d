"""Turning labels as users write them into class indices. The training data fixes the classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ropeway.errors import UserError
from ropeway.ranges import LabelKind

MAX_CLASSES = 100_000
FEW_VALUES = 20


def are_classes(labels: np.ndarray, wanted: LabelKind) -> bool:
    """Returns whether labels [examples] are to be read as classes.

    Labels that are words are always classes, unless `wanted` is "numbers".
    """
    if wanted == "numbers" or labels.dtype.kind not in "buif":
        return wanted != "numbers"
    values, counts = np.unique(labels.astype(np.float64), return_counts=True)
    if (values != values.round()).any():
        return False
    has_no_gap = values[-1] - values[0] + 1 == len(values)
    if wanted != "auto":
        return wanted == "classes" or bool(has_no_gap and values[0] == 0 and len(values) > 1)
    are_numbered, are_repeated = has_no_gap and values[0] in (0, 1), 2 * len(values) <= len(labels)
    if len(values) <= FEW_VALUES:
        return bool(are_numbered or are_repeated or len(values) <= 2)
    # Many distinct values are classes only if they are numbered consecutively, or are about equally
    # frequent. Amounts skip numbers, or have rare values.
    are_even = counts.min() >= 5 and counts.max() <= 1.25 * counts.min()
    return bool((are_numbered and are_repeated) or are_even)


def clean(label: str) -> str:
    """Returns a label with its accents and spaces normalised, and with 3.0 or 3,0 as 3."""
    text = " ".join(unicodedata.normalize("NFC", label.replace("\0", "")).split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def _key(label: str) -> str:
    """Folds a label's case, except in a single letter, where `a` and `A` may be two classes."""
    return label.casefold() if len(label) > 1 else label


def _without_typos(key: str) -> str:
    """Removes likely typos, such as a final full stop, that are reported but not corrected."""
    return unicodedata.normalize("NFKC", key).rstrip(".,;:")


class Classes:
    """The classes among the training labels, each with a name and an index.

    Labels of several letters that differ only in case are one class, named by its commonest
    spelling.
    """

    def __init__(self, training_labels: Iterable[str], origin: object) -> None:
        spellings: dict[str, str] = {}
        counts = Counter[str]()
        for label, count in Counter(training_labels).items():
            counts[clean(label)] += count
        for label in sorted(counts, key=lambda label: (-counts[label], label)):
            spellings.setdefault(_key(label), label)
        if not 2 <= len(spellings) <= MAX_CLASSES:
            raise UserError(
                f"The training data of {origin} has {len(spellings):,} "
                f"class{'es' * (len(spellings) != 1)}. It needs from 2 to {MAX_CLASSES:,}."
            )
        numeric = all(re.fullmatch(r"-?\d{1,18}", key) for key in spellings)
        keys = sorted(spellings, key=lambda key: (int(key) if numeric else 0, key))
        self.names = tuple(spellings[key] for key in keys)
        merged = [f"{x} counts as {spellings[_key(x)]}" for x in counts if x not in self.names]
        self.notes: tuple[str, ...] = (f"The label {', '.join(merged[:3])}.",) if merged else ()
        alike = [(spellings[key], spellings.get(_without_typos(key))) for key in keys]
        typos = [f'"{one}" and "{other}"' for one, other in alike if other not in (None, one)]
        if typos:
            self.notes += (f"{', '.join(typos[:3])} are two classes. Correct any that is a typo.",)
        self._numbers = {key: number for number, key in enumerate(keys)}

    def numbers(self, labels: Sequence[str], where: Callable[[int], str]) -> np.ndarray:
        """Returns each label's class index. `where` names a row in the error for a new label."""
        known = {label: self._numbers.get(_key(clean(label)), -1) for label in set(labels)}
        numbers = np.array([known[label] for label in labels], np.int64)
        if (numbers < 0).any():
            row = int(numbers.argmin())
            raise UserError(
                f"{where(row)} has the label {labels[row]}, which no training example has. "
                "Correct it, or add such examples to the training data."
            )
        return numbers
