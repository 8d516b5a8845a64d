"""Pairing images with masks, and assigning them to splits, by the names of files and folders."""

import re
import unicodedata
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Literal

from ropeway.errors import UserError
from ropeway.pipelines.data.readers.files import finding

Role = Literal["image", "mask", "other"]
_MASK_WORDS = (
    "masks?|labels?|annotations?|annots?|anns?|gts?|ground[ _-]?truths?|segs?|segmentations?"
    "|trimaps?|targets?"
)
_IMAGE_WORDS = "(?:jpeg|png)?images?|imgs?|inputs?|photos?|sat"


def _affix(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|[ ._-]+|(?<=\d))(?:{words})$|^(?:{words})(?:[ ._-]+|(?=\d))")


_MASK_AFFIX, _IMAGE_AFFIX = _affix(_MASK_WORDS), _affix(_IMAGE_WORDS)


@dataclass(frozen=True)
class Pair:
    """An image and its mask."""

    image: str
    mask: str
    key: str  # its entry in the `split_keys` of `Examples`


@dataclass(frozen=True)
class _File:
    """A picture file, with what its path says about it."""

    path: str
    role: Role | None
    split: str | None
    folders: tuple[str, ...]  # those that name neither a role nor a split
    stem: str


def find_pairs(
    root: Path, image_folder: str | None, mask_folder: str | None, *, skip_unpaired: bool
) -> tuple[dict[str, list[Pair]], list[str]]:
    """Pairs each image with its mask. Returns each split's pairs, and notes on what is left out."""
    everything = list(finding.files_under(root))
    paths = list(filter(finding.is_image, everything))
    if not paths:
        raise UserError(f"dataset.path={root} has no images. Give the folder that holds them.")
    found = _with_roles(_parse_paths(root, paths, image_folder, mask_folder))
    images, masks = ([x for x in found if x.role == role] for role in ("image", "mask"))
    if not images or not masks:
        raise UserError(
            f"dataset.path={root} has no {'masks' if images else 'images beside its masks'}. It "
            "needs folders such as images and masks, or names such as a.png and a_mask.png. "
            "dataset.images and dataset.masks take other names of folders."
        )
    mask_of, lone_masks = _match_masks(images, masks)
    notes = []
    if not any(x.split == "test" for x in (*mask_of, *masks)):
        if count := sum(x.split == "test" for x in images):
            notes.append(f"The test images ({count:,}) have no masks: use pipeline=predict.")
        images = [x for x in images if x.split != "test"]
    lone_images = [x for x in images if x not in mask_of]
    if not (skip_unpaired and mask_of):
        _refuse_unpaired(lone_images, lone_masks, can_skip=bool(mask_of))
    counts = {
        "images without a mask": len(lone_images),
        "masks without an image": len(lone_masks),
        "pictures outside the folders of images and masks": sum(x.role == "other" for x in found),
        "files that are not named as images": len(everything) - len(paths),
    }
    notes += finding.left_out(counts)
    return _by_split([(x, mask_of[x]) for x in images if x in mask_of], root), notes


def _normalised(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _parse_paths(
    root: Path, paths: list[str], image_folder: str | None, mask_folder: str | None
) -> list[_File]:
    """Returns each file with the role and the split that its folders' names give it."""
    components = [path[len(str(root)) + 1 :].split("/") for path in paths]
    # An archive often unpacks into more folders, whose names say nothing about any one file.
    levels = zip(*(names[:-1] for names in components), strict=False)
    common_folders = list(takewhile(lambda level: len(set(level)) == 1, levels))
    stated: dict[Role, str | None] = {"image": image_folder, "mask": mask_folder}
    meanings = {
        name: _role_and_split(name, stated)
        for name in {x for names in components for x in names[:-1]}
    }
    for role, name in stated.items():
        if name and not any(_normalised(name.strip("/")) == _normalised(x) for x in meanings):
            raise UserError(
                f"dataset.{role}s={name} names no folder with pictures in {root}. "
                "Give the folder's own name, without a path."
            )

    def parse(path: str, names: list[str]) -> _File:
        role, split, others = None, None, []
        for name in names[len(common_folders) : -1]:
            folder_role, folder_split = meanings[name]
            role, split = folder_role or role, split or folder_split
            if not (folder_role or folder_split):
                others.append(_normalised(name))
        if role is None and image_folder and mask_folder:
            role = "other"
        return _File(path, role, split, tuple(others), _normalised(names[-1].rpartition(".")[0]))

    return list(map(parse, paths, components))


def _role_and_split(folder: str, stated: dict[Role, str | None]) -> tuple[Role | None, str | None]:
    """Returns the role and the split in a folder's name, such as train_masks or trainannot."""
    text = re.sub(
        r"^(train|val|test)(?=annot|mask|label|im)", r"\1 ", " ".join(finding.words(folder))
    )
    for role, name in stated.items():
        if name and _normalised(name.strip("/")) == _normalised(folder):
            return role, finding.split_of(text)
    if text == "segmentation object":  # Pascal VOC's instances, beside its classes
        return "other", None
    known: dict[Role, str] = {"mask": _MASK_WORDS, "image": _IMAGE_WORDS}
    for role, words in known.items():
        if re.search(rf"\b(?:{words})\b", text):
            return "other" if stated[role] else role, finding.split_of(text)
    return None, finding.split_of_folder(folder)


def _with_roles(found: list[_File]) -> list[_File]:
    """Marks each file as an image or a mask: by its folder if possible, and else by its name.

    Folders come first, because a photo may have a name such as face_mask.
    """
    roles = {x.role for x in found} - {"other"}
    by_folder = "mask" in roles and len(roles) > 1
    with_image_folder = {x.split for x in found if x.role == "image"}

    def role(file: _File) -> Role:
        if by_folder or file.role == "other":
            return file.role or ("other" if file.split in with_image_folder else "image")
        return "mask" if _MASK_AFFIX.search(file.stem) else "image"

    return [replace(x, role=role(x)) for x in found]


def _match_masks(images: list[_File], masks: list[_File]) -> tuple[dict[_File, _File], list[_File]]:
    """Returns each image's mask, and the masks that have no image."""
    only_images_have_splits = all(x.split for x in images) and not any(x.split for x in masks)
    are_nested = any(len({x.folders for x in side}) > 1 for side in (images, masks))

    def key(file: _File, stem: str) -> tuple[object, ...]:
        split = None if only_images_have_splits else file.split or "train"
        return split, file.folders if are_nested else (), stem

    by_name: dict[tuple[object, ...], list[_File]] = {}
    by_bare_name: dict[tuple[object, ...], list[_File]] = {}
    for image in images:
        by_name.setdefault(key(image, image.stem), []).append(image)
        by_bare_name.setdefault(key(image, _IMAGE_AFFIX.sub("", image.stem)), []).append(image)
    mask_of: dict[_File, _File] = {}
    lone = []
    for mask in masks:
        # In a name such as target_1_mask, either end may be the affix, so each is tried.
        affixes = _MASK_AFFIX.finditer(mask.stem)
        stems = [mask.stem, *(mask.stem[: x.start()] + mask.stem[x.end() :] for x in affixes)]
        stems.append(re.sub(rf"[ ._-]+(?:{_MASK_WORDS})$", "", mask.stem))
        if finding.is_image(mask.stem):  # such as a.jpg.png
            stems.append(mask.stem.rpartition(".")[0])
        keys = [key(mask, stem) for stem in stems]
        candidates = next((x[k] for x in (by_name, by_bare_name) for k in keys if k in x), [])
        if len(candidates) > 1:
            raise UserError(
                f"{mask.path} could be the mask of {candidates[0].path} or of "
                f"{candidates[1].path}. Remove or rename one, or name the images' folder in "
                "dataset.images."
            )
        if not candidates:
            lone.append(mask)
        elif (first := mask_of.setdefault(candidates[0], mask)) is not mask:
            raise UserError(
                f"{candidates[0].path} has two masks, {first.path} and {mask.path}. "
                "Remove one, or name the masks' folder in dataset.masks."
            )
    return mask_of, lone


def _refuse_unpaired(images: list[_File], masks: list[_File], *, can_skip: bool) -> None:
    faults = [
        f"{lone[0].path} has no {lacking}"
        + (f" (one of {len(lone):,} such files)" if len(lone) > 1 else "")
        for lone, lacking in ((images, "mask"), (masks, "image"))
        if lone
    ]
    if faults:
        skip = ", or add dataset.skip_unpaired=true" if can_skip else ""
        raise UserError(f"{', and '.join(faults)}. Give each image a mask of the same name{skip}.")


def _by_split(pairs: list[tuple[_File, _File]], root: Path) -> dict[str, list[Pair]]:
    has_train_folder = any(image.split == "train" for image, _ in pairs)
    splits: dict[str, list[Pair]] = {}
    for image, mask in pairs:
        if has_train_folder and image.split is None:
            raise UserError(
                f"{image.path} lies beside the train folder, and in no split. "
                "Move it and its mask into train, val or test."
            )
        key = "/".join((*image.folders, image.stem))
        splits.setdefault(image.split or "train", []).append(Pair(image.path, mask.path, key))
    if "train" not in splits:
        raise UserError(f"dataset.path={root} has no training images. Add a train folder.")
    return splits
