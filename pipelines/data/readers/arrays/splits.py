"""Building a `Source` from arrays of inputs and labels, whichever file format held them."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.fields.values import (
    Indexable,
    blocks,
    channels_last,
    first_non_finite_row,
)
from ropeway.pipelines.data.readers.arrays.formats import NamedArray
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.readers.sources.inputs import guess_input_kind
from ropeway.pipelines.data.source import Examples, Source, are_one_hot
from ropeway.ranges import InputKind, LabelKind

Arrays = Mapping[tuple[str, str], NamedArray]  # by split, and by "inputs" or "labels"


def source_of(
    arrays: Arrays,
    origin: str,
    class_names: tuple[str, ...] = (),
    label_kind: LabelKind = "auto",
    input_kind: InputKind | None = None,
) -> Source:
    """Builds a `Source` from arrays. A lone split is the training data, whatever its name."""
    # Only a task of the user's own can do without labels.
    has_labels = label_kind != "unchanged" or any(role == "labels" for _, role in arrays)
    splits, notes = _complete_splits(arrays, origin, has_labels)
    labels = {split: _checked_labels(arrays[split, "labels"]) for split in splits if has_labels}
    train_labels = labels.get(splits[0])
    are_rows = train_labels is not None and train_labels.ndim == 2 and label_kind != "numbers"
    as_floats = are_rows and are_one_hot(labels[splits[0]])

    def examples(split: str) -> Examples:
        inputs = _model_inputs(arrays[split, "inputs"])
        if train_labels is None:
            return Examples(inputs)
        y, name = labels[split], arrays[split, "labels"].name
        if len(inputs) != len(y) or y.shape[1:] != train_labels.shape[1:]:
            raise UserError(
                f"{arrays[split, 'inputs'].name} has {len(inputs):,} examples, and {name} has "
                f"labels of {shape_text(y.shape)}. Use files that belong together."
            )
        return Examples(inputs, y.astype(np.float32) if as_floats else y)

    names = splits if len(splits) > 1 else ["train"]
    by_split = dict(zip(names, map(examples, splits), strict=True))
    input_kind = input_kind or _input_kind(arrays[splits[0], "inputs"], by_split["train"].inputs)
    return Source(
        by_split["train"],
        class_names,
        max_value=_common_white([x.inputs for x in by_split.values()], input_kind, origin),
        origin=origin,
        notes=notes,
        input_kind=input_kind,
    ).with_parts(by_split)


def _complete_splits(
    arrays: Arrays, origin: str, has_labels: bool
) -> tuple[list[str], tuple[str, ...]]:
    """Returns the splits to read, and a note if the test inputs are left out for lack of labels."""
    given = {split for split, _ in arrays}
    splits: list[str] = [split for split in ("train", "val", "test") if split in given]
    notes: tuple[str, ...] = ()
    if has_labels and len(splits) > 1 and splits[-1] == "test" and ("test", "labels") not in arrays:
        unlabelled = arrays[splits.pop(), "inputs"]
        notes = (f"{unlabelled.name} has no labels, so it is left for pipeline=predict.",)
    for split in splits:
        for role, other in ("inputs", "labels"), ("labels", "inputs"):
            if has_labels and (split, role) not in arrays:
                raise UserError(f"{arrays[split, other].name} has no {role} beside it. Add them.")
    if len(splits) > 1 and splits[0] != "train":
        raise UserError(f"{origin} has no training data. Add it.")
    return splits, notes


def _common_white(by_split: list[np.ndarray], kind: InputKind | None, origin: str) -> float:
    """Returns the training inputs' `_white_level`, and refuses splits on different scales."""
    whites = list(map(_white_level, by_split))
    # Features in their own units may exceed 2 or 255 in only one split by chance, so they are
    # refused only if their magnitudes are far apart too.
    peaks = [np.abs(x[blocks(x)[0]]).max() for x in by_split]
    if len(set(whites)) > 1 and (kind != "features" or max(peaks) > 100.0 * min(peaks)):
        raise UserError(
            f"Some splits of {origin} go up to 255 and others do not. Scale them alike."
        )
    return whites[0]


def _input_kind(stored: NamedArray, inputs: np.ndarray) -> InputKind | None:
    """Returns the kind of examples saved as [rows, columns], which may be images or sequences."""
    if stored.values.ndim != 3:
        return None
    array_name = Path(stored.name.partition(" in ")[0]).name
    is_named_as_images = {"image", "images", "imgs"} & {*finding.words(array_name)}
    return "image" if is_named_as_images else guess_input_kind(inputs)


def _white_level(inputs: Indexable) -> float:
    """Returns the stored value of white: 255 for uint8 and for images in that range, else 1."""
    if inputs.dtype == np.uint8 or len(inputs.shape) < 4:
        return 255 if inputs.dtype == np.uint8 else 1
    sample = inputs[blocks(inputs)[0]]
    return 255 if sample.min() >= 0 and 2 < sample.max() <= 255 else 1


def _model_inputs(array: NamedArray) -> np.ndarray:
    """Checks an array of inputs, and returns images as [examples, height, width, channels].

    Images of integers from 0 to 255 become uint8, unless they are mapped from a file.
    """
    x = array.values
    if x.ndim < 2 or x.dtype.kind not in "buif" or not x.size:
        raise UserError(
            f"{array.name} holds {x.dtype} of {shape_text(x.shape)}, "
            "not a numeric row for each example."
        )
    if x.dtype.kind == "f":
        if (row := first_non_finite_row(x)) is not None:
            raise UserError(f"Row {row + 1} of {array.name} is NaN or infinite. Correct it.")
    elif x.ndim > 2 and not isinstance(x, np.memmap) and 0 <= x.min() <= x.max() <= 255:
        x = x.astype(np.uint8, copy=False)
    return x[..., None] if x.ndim == 3 else channels_last(x)


def _checked_labels(array: NamedArray) -> np.ndarray:
    y = array.values
    y = y[..., 0] if y.ndim in (2, 4) and y.shape[-1] == 1 else y
    if y.ndim == 1 and y.dtype.kind in "US":
        words = np.strings.decode(y, "utf-8", "replace") if y.dtype.kind == "S" else y
        from ropeway.pipelines.data.fields.cells import GAP  # late, as it loads PyArrow

        if not any(re.fullmatch(GAP, word.strip()) for word in set(words.tolist())):
            return words
    elif y.ndim > 2 and y.dtype.kind in "buif":  # masks, which may be mapped and large
        return y
    elif y.ndim and y.dtype.kind in "buif" and np.isfinite(y).all():
        numbers = y.astype(float)
        is_whole = (numbers == numbers.round()).all() and np.abs(numbers).max(initial=0) < 2**53
        return y.astype(np.int64) if y.ndim == 1 and is_whole else y
    raise UserError(
        f"{array.name} does not give each example a label, as a word or as finite numbers. "
        "Fill in what is missing."
    )
