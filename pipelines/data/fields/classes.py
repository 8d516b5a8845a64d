"""Labels that are categories. The training data fixes the classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from .field import Label
from .values import Misfit

MAX_CLASSES = 100_000
DECISION = "classes"  # the name of a prediction [examples, 1] that holds class indices
FEW_VALUES = 20
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


def are_classes(labels: np.ndarray, wanted: str) -> bool:
    """Returns whether labels [examples] are to be read as classes.

    `wanted` is a task's `label_kind`. Words are always classes, unless it is "numbers".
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


@dataclass(frozen=True, kw_only=True)
class Classes(Label):
    """The classes that a label may be, in the order of the model's outputs."""

    is_text: bool = False  # if so, a class such as "3" is not predicted as a number

    @classmethod
    def among(cls, training_labels: Iterable[str], origin: object, notes: list[str]) -> "Classes":
        """Returns the classes of some labels, and appends what the user should know to `notes`.

        Labels of several letters that differ only in case are one class, named by its commonest
        spelling.
        """
        spellings: dict[str, str] = {}
        counts = Counter[str]()
        for label, count in Counter(training_labels).items():
            counts[clean(label)] += count
        for label in sorted(counts, key=lambda label: (-counts[label], label)):
            spellings.setdefault(_key(label), label)
        if not 2 <= len(spellings) <= MAX_CLASSES:
            raise Misfit(
                f"The training data of {origin} has {len(spellings):,} "
                f"class{'es' * (len(spellings) != 1)}. It needs from 2 to {MAX_CLASSES:,}."
            )
        numeric = all(re.fullmatch(r"-?\d{1,18}", key) for key in spellings)
        keys = sorted(spellings, key=lambda key: (int(key) if numeric else 0, key))
        names = ((label, spellings[_key(label)]) for label in counts)
        if merged := [f"{label} counts as {name}" for label, name in names if label != name]:
            notes.append(f"The label {', '.join(merged[:3])}.")
        alike = [(spellings[key], spellings.get(_without_typos(key))) for key in keys]
        if typos := [f'"{one}" and "{other}"' for one, other in alike if other not in (None, one)]:
            notes.append(f"{', '.join(typos[:3])} are two classes. Correct any that is a typo.")
        return cls(class_names=tuple(spellings[key] for key in keys))

    def encode(
        self, labels: Sequence[str], where: Callable[[int], str], lack: str = ""
    ) -> np.ndarray:
        """Returns each label's class index. `where` names a row in the error for a new label."""
        exact = {name: index for index, name in enumerate(self.class_names)}
        loose = {_key(clean(name)): index for name, index in exact.items()}
        known = {x: exact.get(x, loose.get(_key(clean(x)), -1)) for x in set(labels)}
        indices = np.array([known[label] for label in labels], np.int64)
        if (indices < 0).any():
            row = int(indices.argmin())
            lack = lack or (
                "no training example has. Correct it, or add such examples to the training data"
            )
            raise Misfit(f"{where(row)} has the label {labels[row]}, which {lack}.")
        return indices

    def decode(self, predicted: np.ndarray) -> list[object]:
        """Returns the class of each index, as an integer or a boolean if all classes spell one."""
        names: Sequence[object] = self.class_names
        if not self.is_text and {*names} == {"False", "True"}:
            names = [name == "True" for name in names]
        elif not self.is_text and all(map(_INTEGER.fullmatch, self.class_names)):
            names = list(map(int, self.class_names))
        return [names[index] for index in predicted]
