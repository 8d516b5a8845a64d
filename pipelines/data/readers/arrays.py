"""From pairs of arrays, whichever format held them, to a `Source`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.input_kinds import guess_input_kind
from ropeway.pipelines.data.readers import files
from ropeway.pipelines.data.readers.labels import Classes, are_classes, is_missing
from ropeway.pipelines.data.source import Examples, Indexable, Source, are_one_hot, blocks
from ropeway.ranges import InputKind, LabelKind

MAX_BYTES = 8 * 2**30  # of an array that has to be unpacked into memory


@dataclass(frozen=True, eq=False)
class Named:
    """An array, with the name by which messages refer to it."""

    name: str  # the file, and the key within it
    values: np.ndarray


Arrays = Mapping[tuple[str, str], Named]  # by split, and by "inputs" or "labels"


def check_size(name: object, shape: tuple[int, ...], dtype: np.dtype) -> int:
    """Returns the bytes of the array that a header claims, refusing an empty or a huge one."""
    size = math.prod(shape) * dtype.itemsize
    claim = f"{name} claims an array of {shape_text(shape)}, which is"
    if size <= 0:
        raise UserError(f"{claim} empty. Check the file.")
    if size > MAX_BYTES:
        raise UserError(
            f"{claim} over {MAX_BYTES // 2**30} GiB. If that is right, save it as .npy."
        )
    return size


def source_of(
    arrays: Arrays,
    origin: str,
    class_names: tuple[str, ...] = (),
    label_kind: LabelKind = "auto",
    input_kind: InputKind | None = None,
) -> Source:
    """Builds a `Source` from arrays. A lone pair is the training data, whatever its name."""
    splits = [
        split
        for split in ("train", "val", "test")
        if (split, "inputs") in arrays or (split, "labels") in arrays
    ]
    notes: tuple[str, ...] = ()
    # Only a task of the user's own can do without labels.
    has_labels = label_kind != "unchanged" or any(role == "labels" for _, role in arrays)
    if has_labels and len(splits) > 1 and splits[-1] == "test" and ("test", "labels") not in arrays:
        notes = (
            f"{arrays[splits.pop(), 'inputs'].name} has no labels, "
            "so it is left for pipeline=predict.",
        )
    for split in splits:
        for role, other in ("inputs", "labels"), ("labels", "inputs"):
            if has_labels and (split, role) not in arrays:
                raise UserError(f"{arrays[split, other].name} has no {role} beside it. Add them.")
    if len(splits) > 1 and splits[0] != "train":
        raise UserError(f"{origin} has no training data. Add it.")
    labels = {split: _labels(arrays[split, "labels"]) for split in splits if has_labels}
    first, classes = labels.get(splits[0]), None
    if first is not None and not class_names:
        if first.ndim == 1 and are_classes(first, label_kind):
            classes = Classes(first.astype(str).tolist(), origin)
            class_names = classes.names
        elif first.ndim == 2 and label_kind != "numbers" and are_one_hot(first):
            class_names = tuple(map(str, range(first.shape[1])))

    def examples(split: str) -> Examples:
        inputs = model_inputs(arrays[split, "inputs"])
        if first is None:
            return Examples(inputs)
        own, name = labels[split], arrays[split, "labels"].name
        if len(inputs) != len(own) or own.shape[1:] != first.shape[1:]:
            raise UserError(
                f"{arrays[split, 'inputs'].name} has {len(inputs):,} examples, and {name} has "
                f"labels of {shape_text(own.shape)}. Use files that belong together."
            )
        if classes:
            own = classes.numbers(own.astype(str).tolist(), lambda row: f"Row {row + 1} of {name}")
        elif class_names and own.ndim == 2:
            own = own.astype(np.float32)
        return Examples(inputs, own)

    parts = dict(zip(splits if len(splits) > 1 else ["train"], map(examples, splits), strict=True))
    input_kind = input_kind or _input_kind(arrays[splits[0], "inputs"], parts["train"].inputs)
    whites = [white_level(part.inputs) for part in parts.values()]
    # Features in their own units may lie just above 2 or 255 in one split and not in another.
    sizes = [np.abs(part.inputs[blocks(part.inputs)[0]]).max() for part in parts.values()]
    if len(set(whites)) > 1 and (input_kind != "features" or max(sizes) > 100.0 * min(sizes)):
        raise UserError(
            f"Some splits of {origin} go up to 255 and others do not. Scale them alike."
        )
    return Source(
        parts["train"],
        class_names,
        parts.get("val"),
        parts.get("test"),
        max_value=whites[0],
        origin=origin,
        notes=(*notes, *(classes.notes if classes else ())),
        input_kind=input_kind,
    )


def _input_kind(stored: Named, inputs: np.ndarray) -> InputKind | None:
    """Of examples that were saved as [rows, columns], and so may be grey images or sequences."""
    if stored.values.ndim != 3:
        return None
    own_name = Path(stored.name.partition(" in ")[0]).name
    is_named_so = {"image", "images", "imgs"} & {*files.words(own_name)}
    return "image" if is_named_so else guess_input_kind(inputs)


def white_level(inputs: Indexable) -> float:
    """Returns the value of white: 255 for uint8 or for images in that range, or else 1."""
    if inputs.dtype == np.uint8 or len(inputs.shape) < 4:
        return 255 if inputs.dtype == np.uint8 else 1
    sample = inputs[blocks(inputs, np.arange(inputs.shape[0]))[0]]
    return 255 if sample.min() >= 0 and 2 < sample.max() <= 255 else 1


def model_inputs(array: Named) -> np.ndarray:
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
        for rows in blocks(x, np.arange(len(x))):
            if len(bad := rows[~np.isfinite(x[rows]).reshape(len(rows), -1).all(axis=1)]):
                raise UserError(f"Row {bad[0] + 1} of {array.name} is NaN or infinite. Correct it.")
    elif x.ndim > 2 and not isinstance(x, np.memmap) and 0 <= x.min() <= x.max() <= 255:
        x = x.astype(np.uint8, copy=False)
    if x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:  # as PyTorch keeps them
        return x.transpose(0, 2, 3, 1)
    return x[..., None] if x.ndim == 3 else x


def _labels(array: Named) -> np.ndarray:
    y = array.values
    y = y[..., 0] if y.ndim in (2, 4) and y.shape[-1] == 1 else y
    if y.ndim == 1 and y.dtype.kind in "US":
        words = np.strings.decode(y, "utf-8", "replace") if y.dtype.kind == "S" else y
        if not any(map(is_missing, set(words.tolist()))):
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
