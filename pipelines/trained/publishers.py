"""The images that published weights expect, as timm's and transformers' files describe them."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from PIL.Image import Resampling
from pydantic import BaseModel, Field

from ropeway.conf.schema import OneOrMore
from ropeway.errors import UserError
from ropeway.models.protocols import Config
from ropeway.pipelines.data.fields.image import Image
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.data.fields.resizing import Resizing
from ropeway.pipelines.system import hub
from ropeway.ranges import Count, Positive

PROCESSOR_FILE = "preprocessor_config.json"
_Share = Annotated[Positive, Field(le=2)]
_Size = Count | dict[str, Count]
_BY_SHORTER_SIDE = "Bit|CLIP|ConvNext|Levit|MobileNet|MobileViT|PoolFormer"  # given one number
_BICUBIC = "Beit|Bit|CLIP|ConvNext|DeiT|Levit|PoolFormer|Siglip"  # given no `resample`
_KNOWN_STEPS = (
    "resize|center_crop|rescale|normalize|convert_rgb|flip_channels?(_order)?|reduce_labels"
)
_WARPED_FROM = 384  # pixels, from which ConvNeXt's processor crops nothing


class _Timm(BaseModel):
    """The `pretrained_cfg` of timm's config.json, with timm's defaults."""

    input_size: tuple[Count, Count, Count] = (3, 224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[Positive, ...] = (0.229, 0.224, 0.225)
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bicubic"
    crop_pct: _Share = 0.875
    crop_mode: Literal["center", "squash", "border"] = "center"

    def as_field(self) -> Image:
        channels, height, width = self.input_size
        scaled = math.floor(height / self.crop_pct), math.floor(width / self.crop_pct)
        keeps = self.crop_mode == "center"
        resizing = Resizing(scaled, (height, width), keeps, self.interpolation, rounds_down=False)
        published = None if self.crop_mode == "border" else resizing
        return _field((height, width, channels), self.mean, self.std, published)


class _Processor(BaseModel):
    """A preprocessor_config.json of transformers."""

    size: _Size = 224
    crop_size: _Size | None = None
    crop_pct: _Share | None = None
    do_center_crop: bool | None = None
    resample: Resampling | None = None
    do_rescale: bool = True
    rescale_factor: Positive = 1 / 255
    do_normalize: bool | None = None
    image_mean: Annotated[tuple[float, ...], OneOrMore] = (0.5,)
    image_std: Annotated[tuple[Positive, ...], OneOrMore] = (0.5,)

    def as_field(self, kind: str, channels: int) -> Image:
        size, crop = _sides(self.size), _sides(self.crop_size or self.size)
        if isinstance(self.size, int):
            keeps = bool(re.match(_BY_SHORTER_SIDE, kind))  # the image's proportions
        else:
            keeps = len(self.size) == 1
        crop = size if self.do_center_crop is False else crop
        if kind.startswith("ConvNext") and size[0] >= _WARPED_FROM:
            keeps = False
        elif kind.startswith(("ConvNext", "Levit", "PoolFormer")):  # their `size` is the crop's
            share = self.crop_pct or (0.9 if kind.startswith("PoolFormer") else 0.875)
            size = int(size[0] / share), int(size[1] / share)
        usual = Resampling.BICUBIC if re.match(_BICUBIC, kind) else Resampling.BILINEAR
        method = (usual if self.resample is None else self.resample).name.lower()
        normalizes = (
            not kind.startswith("MobileViT") if self.do_normalize is None else self.do_normalize
        )
        moments = (self.image_mean, self.image_std) if normalizes else ((0.0,), (1.0,))
        white = 255 * self.rescale_factor if self.do_rescale else 255
        mean, std = (tuple(round(x / white, 9) for x in each) for each in moments)
        return _field((*crop, channels), mean, std, Resizing(size, crop, keeps, method, True))


def images_for(folder: Path, config: Config) -> Image | None:
    """Returns the field of a model's images, or None if its files do not describe them."""
    processor = hub.read_json(folder / PROCESSOR_FILE)
    if timm := config.get("pretrained_cfg"):
        with _readable(f"{folder}/config.json has no readable pretrained_cfg"):
            return _Timm.model_validate(timm).as_field()
    if not processor:
        return None
    for key in (x for x in processor if x.startswith("do_") and processor[x] is True):
        if not re.fullmatch(_KNOWN_STEPS, key[3:]) or processor.get("include_top"):
            raise UserError(
                f"{folder / PROCESSOR_FILE} asks for {key}, which Ropeway cannot do. "
                "Choose another model."
            )
    with _readable(f"{folder}/{PROCESSOR_FILE} is not readable"):
        given = _Processor.model_validate({k: x for k, x in processor.items() if x is not None})
        return given.as_field(_kind(processor), config.get("num_channels", 3))


def imagenets_images() -> Image:
    """Returns the field that most weights for images expect."""
    usual = _Timm()
    channels, height, width = usual.input_size
    return _field((height, width, channels), usual.mean, usual.std, None)


def flips_channels(folder: Path) -> bool:
    """Returns whether a model of transformers reads blue, green and red."""
    processor = hub.read_json(folder / PROCESSOR_FILE)
    stated = processor.get("do_flip_channel_order", processor.get("do_flip_channels"))
    return _kind(processor).startswith("MobileViT") if stated is None else bool(stated)


@contextmanager
def _readable(fault: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError) as error:
        raise UserError(
            f"{fault} with a size, mean and std. Correct it, or move it away."
        ) from error


def _kind(processor: Config) -> str:
    return str(processor.get("image_processor_type") or processor.get("feature_extractor_type"))


def _sides(size: int | dict[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    side = size.get("shortest_edge")
    return (side, side) if side else (size["height"], size["width"])


def _field(
    shape: tuple[int, ...],
    mean: tuple[float, ...],
    std: tuple[float, ...],
    published: Resizing | None,
) -> Image:
    preprocessing = Preprocessing(shape, shape, mean=mean, std=std)
    return Image(
        preprocessing=preprocessing, resizing="crop" if published else "pad", published=published
    )
