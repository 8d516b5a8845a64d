"""Checking a `Source` from any reader, and converting its labels to classes or to numbers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from ropeway.errors import UserError, shape_text, suggest
from ropeway.pipelines.data.readers.arrays import first_non_finite_row
from ropeway.pipelines.data.readers.labels import Classes, are_classes
from ropeway.pipelines.data.source import Examples, Source, are_one_hot, fields_of, map_fields
from ropeway.pipelines.data.splits import shapes_text
from ropeway.ranges import InputKind, LabelKind


def check_source(source: Source, label_kind: LabelKind) -> Source:
    """Checks a source's arrays, and converts its labels to the kind that the task wants."""
    if not source.tokenizer:  # a text's labels are as large as the text, so they stay on disk
        source = _map_splits(source, lambda _, examples: _as_arrays(examples))
    for name, examples in source.parts.items():
        _check_arrays(f"The {name} data of {source.origin}", examples, source.train)
    _check_input_kinds(source)
    if source.train.labels is None or source.tokenizer:
        return source
    if label_kind == "numbers" and source.has_one_class_each:
        source = _with_amounts(source)
    elif not source.class_names:
        source = _with_classes(source, label_kind)
    if source.train.labels.dtype.kind not in "buif":
        raise UserError(
            f"The labels of {source.origin} are {source.train.labels.dtype}, and this task needs "
            "numbers. Give numbers, or use task=classification."
        )
    if source.has_one_class_each and source.train.labels.ndim == 1:
        source = _map_splits(source, lambda name, x: _with_indices(source, name, x))
    return source


def _map_splits(source: Source, change: Callable[[str, Examples], Examples]) -> Source:
    changed: dict[str, Any] = {name: change(name, x) for name, x in source.parts.items()}
    return replace(source, **changed)


def _as_arrays(examples: Examples) -> Examples:
    """Converts lists and pandas objects to arrays, which an array of row numbers can index."""

    def array(values: Any) -> Any:
        is_indexable = hasattr(values, "dtype") and not hasattr(values, "iloc")
        return values if is_indexable else np.asarray(values)

    if isinstance(examples.labels, Mapping):
        raise UserError("Labels must be one array. Put further ones into the dict of inputs.")
    labels = None if examples.labels is None else array(examples.labels)
    if labels is not None and len(labels.shape) < 3:
        labels = np.asarray(labels[np.arange(labels.shape[0])])
        labels = labels.astype(str) if labels.dtype.kind in "OS" else labels
    return replace(
        examples,
        inputs=map_fields(array, examples.inputs),
        labels=labels,
        groups=None if examples.groups is None else np.asarray(examples.groups),
        times=None if examples.times is None else _as_times(np.asarray(examples.times)),
    )


def _as_times(times: np.ndarray) -> np.ndarray:
    """Returns numbers, dates, or dates in ISO's spelling, as numbers in the same order."""
    if times.dtype.kind not in "buif":
        import pandas as pd

        texts = times if times.dtype.kind == "M" else times.astype(str)
        moments = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
        times = np.asarray((moments - moments.min()).total_seconds())
    if times.dtype.kind == "f" and np.isnan(times).any():
        raise UserError(
            f"The time of row {np.isnan(times).argmax() + 1} is missing, or is no number or date "
            "such as 2024-12-31. Correct it."
        )
    return times if times.dtype.kind in "if" else times.astype(np.int64)


def _check_arrays(where: str, examples: Examples, train: Examples) -> None:
    arrays = fields_of(examples.inputs)
    if examples is train and not (
        arrays and all(x.shape and all(x.shape) for x in arrays.values())
    ):
        raise UserError(f"{where} is empty.")
    if not isinstance(examples.inputs, dict) and len(examples.inputs.shape) < 2:
        raise UserError(f"{where} has one number for each example. Give it as a column, [n, 1].")
    for name, values in arrays.items():
        if values.dtype.kind not in "buif":
            raise UserError(f"{where} has {name} of the type {values.dtype}. Give numbers.")
    found, wanted = (map_fields(lambda x: x.shape[1:], x.inputs) for x in (examples, train))
    if found != wanted:
        raise UserError(
            f"{where} has examples of {shapes_text(found)}, and the training data of "
            f"{shapes_text(wanted)}. They must agree."
        )
    found, wanted = (
        "none" if x.labels is None else shape_text(("n", *x.labels.shape[1:]))
        for x in (examples, train)
    )
    if found != wanted:
        raise UserError(
            f"{where} has the labels {found}, and the training data {wanted}. They must agree."
        )
    labels = {} if examples.labels is None else {"labels": examples.labels}
    for name, values in (arrays | labels).items():
        if values.shape[0] != len(examples):
            raise UserError(
                f"{where} has {len(examples)} {next(iter(arrays))} and {values.shape[0]} {name}."
            )
    has_float_labels = examples.labels is not None and examples.labels.dtype.kind == "f"
    if has_float_labels and (row := first_non_finite_row(examples.labels)) is not None:
        raise UserError(
            f"{where} has a label that is NaN or infinite, in {examples.name(row)}. "
            "Correct or remove it."
        )


def _check_input_kinds(source: Source) -> None:
    kinds, fields = source.input_kind, fields_of(source.train.inputs)
    for name, kind in ({} if kinds is None else fields_of(kinds)).items():
        if kind not in get_args(InputKind):
            raise UserError(
                f"{source.origin} gives the input_kind {kind}. {suggest(kind, get_args(InputKind))}"
            )
        if name not in fields:
            raise UserError(
                f"The input_kind of {source.origin} must be a dict whose keys are among its "
                f"inputs: {', '.join(fields)}."
            )


def _with_classes(source: Source, label_kind: LabelKind) -> Source:
    """Names the classes of a source that left them unnamed, if its labels are classes."""
    if source.task and label_kind == "auto":
        label_kind = "classes" if source.task == "classification" else "numbers"
    labels = source.train.labels
    if len(labels.shape) == 2 and labels.shape[1] == 1 and are_classes(labels[:, 0], label_kind):
        source = _map_splits(source, lambda _, x: replace(x, labels=x.labels[:, 0]))
        labels = source.train.labels
    if len(labels.shape) == 2 and label_kind != "numbers" and are_one_hot(labels):
        names = source.label_names or tuple(map(str, range(labels.shape[1])))
        return replace(source, class_names=names, label_names=())
    if len(labels.shape) != 1 or not are_classes(labels, label_kind):
        return source
    classes = Classes(labels.astype(str).tolist(), source.origin)

    def numbered(split: str, examples: Examples) -> Examples:
        indices = classes.numbers(
            examples.labels.astype(str).tolist(),
            lambda row: f"In the {split} data of {source.origin}, {examples.name(row)}",
        )
        return replace(examples, labels=indices)

    notes = (*source.notes, *classes.notes)
    source = replace(_map_splits(source, numbered), has_text_labels=labels.dtype.kind == "U")
    return replace(source, class_names=classes.names, label_names=(), notes=notes)


def _with_amounts(source: Source) -> Source:
    """Replaces class indices with the numbers that the class names spell."""
    labels = source.train.labels
    if labels.ndim == 2:
        return replace(source, class_names=(), label_names=source.class_names)
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        return replace(source, class_names=())
    try:
        amounts = np.array(source.class_names, float)
    except ValueError:
        raise UserError(
            f"The labels of {source.origin} are classes, such as {source.class_names[0]}, and "
            "this task needs numbers. Use task=classification."
        ) from None

    def looked_up(name: str, examples: Examples) -> Examples:
        return replace(examples, labels=amounts[_with_indices(source, name, examples).labels])

    return replace(_map_splits(source, looked_up), class_names=())


def _with_indices(source: Source, split: str, examples: Examples) -> Examples:
    """Checks that the labels are valid class indices, and converts them to int64."""
    labels, count = examples.labels, len(source.class_names)
    where = f"The {split} data of {source.origin} has the label"
    if labels.dtype.kind == "f" and len(wrong := labels[labels != labels.round()]):
        raise UserError(
            f"{where} {wrong[0]:g}, which is not a class. "
            "Give whole numbers, or use task=regression."
        )
    if len(wrong := labels[(labels < 0) | (labels >= count)]):
        raise UserError(
            f"{where} {wrong[0]}, outside the classes 0 to {count - 1} that training knows."
        )
    return replace(examples, labels=labels.astype(np.int64))
