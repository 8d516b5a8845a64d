"""`dataset=image_masks`: images, each with a mask that gives every pixel a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from ropeway.disk_cache import Entry
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.fields import pictures
from ropeway.pipelines.data.fields.mask import Mask
from ropeway.pipelines.data.fields.mask_classes import MaskClasses, find_classes
from ropeway.pipelines.data.fields.mask_values import IGNORED, Contents, decode, inspect
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.readers.files import finding
from ropeway.pipelines.data.readers.images import cache
from ropeway.pipelines.data.readers.images.pairs import Pair, find_pairs
from ropeway.pipelines.data.readers.images.settings import BitDepth, Channels, ImageSettings, Sizes
from ropeway.pipelines.data.source import Examples, Source
from ropeway.ranges import Positive

_DEFAULT_SIDE = 128
_MEASURED_MASKS = 8
# Splitting by file name keeps each pair in its split when files are added. The splits then have
# only approximately the requested size, which is close enough from this many pairs on.
_PAIRS_SPLIT_BY_NAME = 300


@dataclass(frozen=True)
class _CheckedPair:
    """A pair whose image and mask can both be read, and have the same size."""

    pair: Pair
    mask: Contents
    box: pictures.Box
    is_turned: bool


def load(
    path: Path,
    image_size: Sizes = None,
    fit: Literal["stretch", "pad"] = "stretch",
    channels: Channels = None,
    ignore_label: int | str | None = "auto",
    classes: Sequence[int | str] | None = None,
    threshold: Positive | None = None,
    images: str | None = None,
    masks: str | None = None,
    skip_unpaired: bool = False,
    score_resized: bool = False,
    trained_with: Schema | None = None,
    bit_depth: BitDepth = None,
) -> Source:
    """Reads the images under `path` and their masks, through the cache."""
    if not finding.require(path).is_dir():
        raise UserError(f"dataset.path={path} is a file. Give the folder of images and masks.")
    if threshold is not None and (classes or ignore_label not in ("auto", None)):
        raise UserError(
            "dataset.threshold makes every pixel 0 or 255, so "
            f"dataset.{'classes' if classes else 'ignore_label'} does not apply. Unset one."
        )
    pairs, notes = find_pairs(path, images, masks, skip_unpaired=skip_unpaired)
    settings = ImageSettings(image_size, channels, fit, trained_with, bit_depth, _DEFAULT_SIDE)
    field = settings.propose("inputs", [pair.image for pair in pairs["train"]], path, notes)
    image_format = field.format
    cache_names = {split: f"{path} {split} pairs" for split in pairs}
    checked, decoded = {}, {}
    unreadable: dict[str, str] = {}
    for split, cache_name in cache_names.items():
        rows, failures = _check_pairs(pairs[split], image_format, threshold, cache_name)
        decoded[split] = cache.decode_images([x.pair.image for x in rows], image_format, cache_name)
        checked[split] = list(compress(rows, decoded[split].is_read))
        unreadable |= failures | decoded[split].unreadable
    if not checked["train"]:
        file, why = next(iter(unreadable.items()))
        raise UserError(f"No training pair can be read. Replace files such as {file}: {why}.")
    all_pairs = [x for rows in checked.values() for x in rows]
    mask_classes = find_classes(
        {x.pair.mask: x.mask for x in all_pairs},
        [x.pair.mask for x in checked["train"]],
        ignore_label,
        classes or None,
    )

    size = image_format.height, image_format.width
    is_full_size = not score_resized and any(x.mask.size != size for x in all_pairs)

    def examples(split: str) -> Examples:
        rows = checked[split]
        return Examples(
            decoded[split].stored,
            _decode_masks(rows, mask_classes, image_format, threshold, cache_names[split]),
            [x.pair.image for x in rows],
            [x.pair.key for x in rows] if len(rows) >= _PAIRS_SPLIT_BY_NAME else None,
            original=partial(_at_own_size, rows, mask_classes, threshold) if is_full_size else None,
        )

    if turned := sum(x.is_turned for x in all_pairs):
        notes.append(
            f"Images with an EXIF rotation ({turned:,}) are turned upright, "
            "and their masks must fit them that way."
        )
    if threshold is not None:
        notes.append(f"Mask values from {threshold:g} up count as 255, and the rest as 0.")
    splits = {split: examples(split) for split in pairs}
    if is_full_size:
        version = [(x.mask, x.box) for x in checked["train"]], mask_classes
        entry = Entry("images", (cache_names["train"], "kept IoU", size, fit), version)
        kept = entry.fetch_json(lambda: _kept_iou(splits["train"], checked["train"]))
        notes.append(
            f"Masks are scored at their own size. Resized to {shape_text(size)} and back, they "
            f"keep a mean IoU of {kept:.2f}; dataset.image_size changes that."
        )
    notes += mask_classes.notes
    if fit == "pad":
        notes.append("Padding is ignored.")
    label = Mask(
        class_names=mask_classes.names, size=size, palette=mask_classes.palette, resizing=fit
    )
    return Source(
        splits["train"],
        label.class_names,
        max_value=255,
        origin=str(path),
        notes=tuple(notes),
        unreadable=unreadable,
        task="segmentation",
        input_kind="image",
        ignore_label=IGNORED,
        schema=Schema((field,), label),
    ).with_parts(splits)


def _at_own_size(
    rows: list[_CheckedPair], classes: MaskClasses, threshold: float | None, row: int
) -> np.ndarray:
    """Returns a mask's class indices, at the size of its file."""
    mask = rows[row].mask
    whole = pictures.Box(height=mask.size[0], width=mask.size[1], top=0, left=0)
    return decode(rows[row].pair.mask, threshold, classes.indices(mask), whole, mask.size)


def _kept_iou(examples: Examples, rows: list[_CheckedPair]) -> float:
    """Returns the mean IoU between some masks and what resizing has left of them."""
    assert examples.original
    counts = np.zeros((3, IGNORED + 1))  # each class's pixels: before, after, and in both
    for row in np.unique(np.linspace(0, len(rows) - 1, _MEASURED_MASKS, dtype=int)):
        before, box = examples.original(row), rows[row].box
        inner = examples.labels[row[None]][0, box.top :, box.left :][: box.height, : box.width]
        after = Image.fromarray(inner).resize(before.shape[::-1], Image.Resampling.NEAREST)
        before, after = (x[before != IGNORED] for x in (before, np.asarray(after)))
        counts += [
            np.bincount(x, minlength=IGNORED + 1) for x in (before, after, before[before == after])
        ]
    before, after, both = counts[:, counts[0] > 0]
    return float(np.mean(both / (before + after - both))) if len(both) else 1.0


def _check_pairs(
    pairs: list[Pair], image_format: pictures.ImageFormat, threshold: float | None, cache_name: str
) -> tuple[list[_CheckedPair], dict[str, str]]:
    """Returns the pairs that can be read, and the reason for each file that cannot."""
    geometries = cache.inspect_files(
        [pair.image for pair in pairs],
        partial(pictures.geometry, image_format=image_format),
        [cache_name, "geometry", vars(image_format)],
    )
    contents = cache.inspect_files(
        [pair.mask for pair in pairs],
        partial(inspect, threshold=threshold),
        [cache_name, "contents", threshold],
    )
    rows = []
    unreadable: dict[str, str] = {}
    for pair, geometry, content in zip(pairs, geometries, contents, strict=True):
        findings = {pair.image: geometry, pair.mask: content}
        if failures := {file: why for file, why in findings.items() if isinstance(why, str)}:
            unreadable |= failures
            continue
        (size, box, is_turned), mask = geometry, Contents(*content)
        if mask.size != size:
            turned = " once its EXIF rotation is applied" if is_turned else ""
            raise UserError(
                f"{pair.mask} is {shape_text(mask.size)} (height×width), and {pair.image} is "
                f"{shape_text(size)}{turned}. Export the mask at its image's size."
            )
        rows.append(_CheckedPair(pair, mask, pictures.Box(*box), is_turned))
    return rows, unreadable


def _decode_masks(
    rows: list[_CheckedPair],
    classes: MaskClasses,
    image_format: pictures.ImageFormat,
    threshold: float | None,
    cache_name: str,
) -> cache.MappedImages:
    """Returns the masks as class indices, uint8 [examples, height, width]."""
    size, paths = (image_format.height, image_format.width), [x.pair.mask for x in rows]
    details = [(classes.indices(x.mask), x.box) for x in rows]

    def mask_at(position: int) -> np.ndarray:
        return decode(paths[position], threshold, *details[position], size)

    key = [cache_name, "masks", size, image_format.fit, threshold, classes.ignored]
    labels = cache.decode_cached(paths, mask_at, size, key, details)
    for file, why in labels.unreadable.items():
        raise UserError(f"{file} cannot be read: {why}. Save it again.")
    return labels.stored
