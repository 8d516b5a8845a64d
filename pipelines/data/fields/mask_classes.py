"""Deciding which values in a set of masks are classes, and which value is ignored."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from .mask_values import GREY_STEP, IGNORED, WHITE, Contents, Kind
from .values import Misfit

MAX_CLASSES = IGNORED
_LARGEST_CLASS_NUMBER = 40  # nobody could tell values up to this apart as greys
_LEAST_INTERIOR = 0.02  # a value with a smaller fraction of interior pixels only lines edges
_EDGE_VALUES_OF_A_BLUR = 3  # a mask with this many such values may be blurred
_SHOWN_CLASSES = 24  # in a note


@dataclass(frozen=True)
class MaskClasses:
    """The classes of a set of masks: the value that stands for each, and the ignored value."""

    kind: Kind
    values: tuple[int, ...]
    ignored: int | None
    palette: tuple[tuple[int, int, int], ...]
    notes: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """Each class's value as text."""
        return tuple(_name(value, self.kind) for value in self.values)

    def indices(self, mask: Contents) -> dict[int, int]:
        """Maps each value that one mask file stores to its class index."""
        return {
            stored: IGNORED if value == self.ignored else self.values.index(value)
            for stored, value in zip(mask.values, _values_as(mask, self.kind), strict=True)
        }


def find_classes(
    masks: Mapping[str, Contents],
    training: Sequence[str],
    ignore_label: int | str | None,
    stated: Sequence[int | str] | None,
) -> MaskClasses:
    """Decides the classes from the training masks, and checks that no mask has another value.

    `masks` holds every mask by path, and `training` lists the paths of the training masks. `stated`
    is `dataset.classes`, which is used instead if it is set.
    """
    for path, mask in masks.items():
        if not mask.values:
            raise _blur_error(path, mask)
    kind = _common_kind(masks)
    values_by_path = {path: _values_as(mask, kind) for path, mask in masks.items()}
    all_values = {value for values in values_by_path.values() for value in values}
    classes = None if stated is None else {_parse_value(x, kind, "classes") for x in stated}
    if classes is None:
        _refuse_blur(masks, kind)
    if ignore_label == "auto":
        if classes is None and kind == "grey":
            _refuse_two_foregrounds(values_by_path)
        is_void = kind != "colour" and WHITE in all_values - (classes or set())
        ignored = WHITE if is_void and _are_class_numbers(all_values - {WHITE}) else None
    else:
        ignored = None if ignore_label is None else _parse_value(ignore_label, kind, "ignore_label")

    pixels: Counter[int] = Counter()
    for path in training:
        for value, count in zip(values_by_path[path], masks[path].pixels, strict=True):
            pixels[value] += count
    values = sorted((classes or set(pixels)) - {ignored})
    known = {*values, ignored}
    for path, mask_values in values_by_path.items():
        if unknown := [value for value in mask_values if value not in known]:
            lacking = "dataset.classes lacks" if classes else "no training mask has"
            raise Misfit(
                f"{path} has the value {_name(unknown[0], kind)}, which {lacking}. Correct the "
                "mask, list every class in dataset.classes, or set dataset.ignore_label."
            )
    _check_count(values, kind, training[0])
    colours = _common_palette(masks.values()) if kind == "palette" else {}
    palette = [colours.get(value, value * GREY_STEP) for value in values] if colours else []
    notes = _notes(values, ignored, pixels, kind, is_guess=ignore_label == "auto")
    if any(mask.has_transparency for mask in masks.values()):
        notes.append(f"Transparent pixels count as {_name(0, kind)}.")
    if kind != "palette" and any(mask.kind == "palette" for mask in masks.values()):
        notes.append("The masks do not share one palette, so they are read by colour.")
    rgb = tuple((x >> 16, x >> 8 & 255, x & 255) for x in palette)
    return MaskClasses(kind, tuple(values), ignored, rgb, tuple(notes))


def _common_palette(masks: Collection[Contents]) -> dict[int, int]:
    """Maps each palette index to its colour. The result is empty unless all the masks agree."""
    if any(mask.kind != "palette" for mask in masks):
        return {}
    entries = {entry for mask in masks for entry in zip(mask.values, mask.colours, strict=True)}
    return dict(entries) if len(dict(entries)) == len(entries) else {}


def _common_kind(masks: Mapping[str, Contents]) -> Kind:
    """Returns the kind of value by which all the masks can be compared.

    PNG optimisers and GIF writers give each file its own palette. Palette indices then differ from
    file to file, and only the colours can be compared.
    """
    if _common_palette(masks.values()):
        return "palette"
    coloured = [path for path, mask in masks.items() if _is_coloured(mask)]
    if not coloured:
        return "grey"
    for path, mask in masks.items():
        has_numbers = any(x and not _LARGEST_CLASS_NUMBER < x <= WHITE for x in mask.values)
        if mask.kind == "grey" and has_numbers:
            raise Misfit(
                f"{path} holds class numbers, and {coloured[0]} holds colours. "
                "Save all the masks in one way."
            )
    return "colour"


def _is_coloured(mask: Contents) -> bool:
    return any(colour % GREY_STEP for colour in _values_as(mask, "colour"))


def _values_as(mask: Contents, kind: Kind) -> list[int]:
    """Returns a mask's values, converted to the kind that the whole set is read as."""
    if mask.kind == kind:
        return mask.values
    if mask.kind == "grey":
        return [value * GREY_STEP for value in mask.values]
    colours = mask.colours or mask.values
    return colours if kind == "colour" else [colour // GREY_STEP for colour in colours]


def _name(value: int, kind: Kind) -> str:
    return f"#{value:06x}" if kind == "colour" else str(value)


def _parse_value(setting: int | str, kind: Kind, key: str) -> int:
    text = str(setting).strip()
    if kind == "colour" and re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return int(text[1:], 16)
    if kind != "colour" and re.fullmatch(r"-?\d+", text):
        return int(text)
    held, example = {
        "colour": ("colours", "\"'#ffffff'\", with its quotes"),
        "palette": ("palette indices", "255"),
        "grey": ("grey values", "255"),
    }[kind]
    raise Misfit(f"dataset.{key} has {text}, but the masks hold {held}. Use one like {example}.")


def _are_class_numbers(values: Collection[int]) -> bool:
    """Returns whether values are class numbers, such as 0, 1, 2, and not greys, such as 0, 128."""
    largest = max(_LARGEST_CLASS_NUMBER, min(2 * len(values), WHITE))
    return len(values) > 1 and max(values) <= largest


def _refuse_two_foregrounds(values_by_path: Mapping[str, list[int]]) -> None:
    """Refuses binary masks that disagree on the foreground's value, such as 1 and 255."""
    first_with: dict[int, str] = {}
    for path, values in values_by_path.items():
        foreground = set(values) - {0}
        if len(foreground) > 1 or not foreground <= {1, WHITE, 65535}:
            return
        if foreground:
            first_with.setdefault(foreground.pop(), path)
    if len(first_with) > 1:
        (low, one), (high, other) = sorted(first_with.items())[:2]
        raise Misfit(
            f"{one} marks pixels with {low}, and {other} with {high}. Add dataset.threshold=1 if "
            f"both mean the same, dataset.ignore_label={high} if {high} does not count, or "
            "dataset.ignore_label=null if they are two classes."
        )


def _refuse_blur(masks: Mapping[str, Contents], kind: Kind) -> None:
    """Refuses masks that were blurred by resizing, anti-aliasing or JPEG compression.

    A real class fills an area in some mask, whereas the values that blurring adds only line edges.
    """
    if not any(map(_is_coloured, masks.values())):
        kind = "grey"  # otherwise a grey palette's indices would pass for class numbers
    values_by_path = {path: _values_as(mask, kind) for path, mask in masks.items()}
    pixels: Counter[int] = Counter()
    interior: Counter[int] = Counter()
    for path, mask in masks.items():
        counts = zip(values_by_path[path], mask.pixels, mask.interior, strict=True)
        for value, count, inside in counts:
            pixels[value] += count
            interior[value] += inside
    edge_values = {value for value in pixels if interior[value] < _LEAST_INTERIOR * pixels[value]}
    edge_values -= {min(pixels), max(pixels)}  # a blur lies between the true values
    # A few of many real classes may be thin, but after blurring most values are thin.
    are_most_thin = 2 * len(edge_values) > len(pixels)
    is_smooth = are_most_thin and max(edge_values, default=0) > _LARGEST_CLASS_NUMBER
    for path, mask in masks.items():
        count = len(edge_values.intersection(values_by_path[path]))
        if (mask.is_jpeg and count) or (count >= _EDGE_VALUES_OF_A_BLUR and is_smooth):
            raise _blur_error(path, mask)


def _blur_error(path: str, mask: Contents) -> Misfit:
    cause = (
        "JPEG compression has blurred it"
        if mask.is_jpeg
        else "it was probably resized or anti-aliased"
    )
    exact = "" if mask.is_jpeg or not mask.values else " If all are classes, set dataset.classes."
    return Misfit(
        f"{path} has {mask.distinct:,} different values: {cause}. Export the masks as PNG without "
        "smoothing. For two classes, dataset.threshold will do: 128 for masks of 0 and 255."
        f"{exact}"
    )


def _check_count(values: Sequence[int], kind: Kind, example: str) -> None:
    if len(values) > MAX_CLASSES:
        raise Misfit(
            f"The training masks, such as {example}, have {len(values):,} classes, and at most "
            f"{MAX_CLASSES} can be used. If they number objects, add dataset.threshold=1."
        )
    if len(values) < 2:
        held = f"only the class {_name(values[0], kind)}" if values else "no class"
        raise Misfit(
            f"The training masks, such as {example}, have {held}, and two are needed. "
            "Check them, dataset.ignore_label and dataset.threshold."
        )


def _notes(
    values: Sequence[int], ignored: int | None, pixels: Counter[int], kind: Kind, *, is_guess: bool
) -> list[str]:
    total = pixels.total()

    def with_percentage(value: int) -> str:
        fraction = pixels[value] / total
        return f"{_name(value, kind)} ({'<0.1%' if 0 < fraction < 0.001 else f'{fraction:.1%}'})"

    listed = ", ".join(map(with_percentage, values[:_SHOWN_CLASSES]))
    more = f" and {len(values) - _SHOWN_CLASSES} more" if len(values) > _SHOWN_CLASSES else ""
    notes = [f"The masks have {len(values)} classes, with these shares of pixels: {listed}{more}."]
    if ignored is None:
        return [*notes, "No value is ignored."]
    why = ", as it looks like a marker; dataset.ignore_label=null makes it a class"
    return [*notes, f"The value {with_percentage(ignored)} is ignored{why if is_guess else ''}."]
