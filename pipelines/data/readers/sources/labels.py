"""Choosing the field of a source's labels, and converting them to what that field holds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.fields.amounts import Amounts
from ropeway.pipelines.data.fields.classes import Classes, are_classes
from ropeway.pipelines.data.fields.field import Label
from ropeway.pipelines.data.fields.mask import Mask
from ropeway.pipelines.data.fields.tokens import Tokens
from ropeway.pipelines.data.fields.values import View
from ropeway.pipelines.data.refusing import refusing
from ropeway.pipelines.data.source import Source, are_one_hot
from ropeway.ranges import LabelKind

# (where, some labels, a function that names one of their rows) -> the labels as they are to be
Conversion = Callable[[str, np.ndarray, Callable[[int], str]], np.ndarray]
_UNSAMPLED = "none of the sampled examples has. State the dataset's class_names"


def with_label(source: Source, wanted: LabelKind) -> Source:
    """Returns the source with a field for its labels, of the kind that the task wants."""
    if not (label := source.schema.label) and source.train.labels is not None:
        source, label = _converted(source, wanted)
    if not label:
        return source
    schema = replace(source.schema, label=label)
    return replace(source, schema=schema, class_names=label.class_names)


def _converted(source: Source, wanted: LabelKind) -> tuple[Source, Label]:
    if count := source.vocabulary:
        source = replace(_in_range(source, count), task=source.task or "language_model")
        return source, Tokens(vocabulary=count)
    is_text = source.train.labels.dtype.kind in "OSU"
    if wanted == "numbers" and source.has_one_class_each and not is_text:
        source = _with_amounts(source)
    elif is_text or not source.class_names:
        if source.task and wanted == "auto":
            wanted = "classes" if source.task == "classification" else "numbers"
        source = with_classes(source, wanted)
    labels, names = source.train.labels, tuple(source.class_names)
    if labels.dtype.kind not in "buif":
        raise UserError(
            f"The labels of {source.origin} are text, and this task needs numbers. Give numbers, "
            "or use task=classification."
        )
    source = _in_range(source, len(names)) if names else source
    if len(labels.shape) == 3 and (names or labels.dtype.kind != "f"):
        return source, Mask(class_names=names, size=labels.shape[1:])
    if names:
        return source, Classes(class_names=names, is_text=is_text)
    return source, Amounts(names=tuple(source.label_names), shape=labels.shape[1:])


def _mapped(source: Source, convert: Conversion) -> Source:
    """Converts each split's labels: at once if they are in memory, and else as they are read."""

    def of_any_rows(where: str, labels: np.ndarray) -> np.ndarray:
        return convert(where, labels, lambda _: "an example")

    splits = {}
    for name, examples in source.parts.items():
        where, labels = f"The {name} data of {source.origin}", examples.labels
        if type(labels) is np.ndarray:
            splits[name] = replace(examples, labels=convert(where, labels, examples.name))
        else:
            splits[name] = replace(examples, labels=View(labels, partial(of_any_rows, where)))
    return source.with_parts(splits)


def with_classes(source: Source, wanted: LabelKind) -> Source:
    """Numbers the labels if they are classes, and names the classes if the source has not."""
    labels, notes = source.train.sample.labels, list(source.notes)
    if len(labels.shape) == 2 and labels.shape[1] == 1 and are_classes(labels[:, 0], wanted):
        source, labels = _mapped(source, lambda _, x, __: x[:, 0]), labels[:, 0]
    if len(labels.shape) == 2 and wanted != "numbers" and are_one_hot(labels):
        names = source.label_names or tuple(map(str, range(labels.shape[1])))
        return replace(source, class_names=names, label_names=())
    if len(labels.shape) != 1 or not are_classes(labels, wanted):
        return source
    if source.class_names:
        classes, lack = Classes(class_names=source.class_names), "class_names lacks. Add it"
    else:
        classes = Classes.among(_as_texts(labels), source.origin, notes)
        lack = _UNSAMPLED if source.train.has_unread_labels else ""

    @refusing()
    def numbered(where: str, labels: np.ndarray, name: Callable[[int], str]) -> np.ndarray:
        return classes.encode(_as_texts(labels), lambda row: f"{where}, in {name(row)},", lack)

    source = replace(_mapped(source, numbered), notes=tuple(notes))
    return replace(source, class_names=classes.class_names, label_names=())


def _as_texts(labels: np.ndarray) -> list[str]:
    if labels.dtype.kind == "S":
        labels = np.strings.decode(labels, "utf-8", "replace")
    return labels.astype(str).tolist()


def _with_amounts(source: Source) -> Source:
    """Replaces class indices with the numbers that the class names spell."""
    labels = source.train.sample.labels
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
    looked_up = _mapped(_in_range(source, len(amounts)), lambda _, x, __: amounts[x])
    return replace(looked_up, class_names=())


def _in_range(source: Source, count: int) -> Source:
    """Checks that the labels are valid indices. Single ones become int64.

    Among larger labels a negative one may mark what does not count. The task checks those that can
    be read beforehand.
    """
    is_single = len(source.train.labels.shape) == 1
    if not (is_single or source.train.has_unread_labels or source.vocabulary):
        return source

    def checked(where: str, labels: np.ndarray, _: object) -> np.ndarray:
        if is_single and labels.dtype.kind == "f" and len(wrong := labels[labels != labels // 1]):
            raise UserError(
                f"{where} has the label {wrong[0]:g}, which is not a class. "
                "Give whole numbers, or use task=regression."
            )
        is_ignored = False if is_single else (labels < 0) | (labels == source.ignore_label)
        if len(wrong := labels[((labels < 0) | (labels >= count)) & ~np.array(is_ignored)]):
            what = "tokens" if source.vocabulary else "classes"
            raise UserError(
                f"{where} has the label {wrong[0]}, outside the {what} 0 to {count - 1} that "
                "training knows."
            )
        return labels.astype(np.int64) if is_single else labels

    return _mapped(source, checked)
