"""IDX, the format of MNIST and its relatives."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data.source import Examples, Source

MAX_CLASSES = 100_000
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)
_READ_BYTES = 16 * 2**20

Files = dict[tuple[str, str], Path]  # by ("train" or "test", "images" or "labels")


def load(path: Path) -> Source:
    """The pairs of files in a folder. A lone pair is split by `dataset.test_fraction`."""
    files = find(path)
    if not files:
        raise UserError(
            f"dataset.path={path} holds no IDX files. Give the folder with "
            "train-images-idx3-ubyte and train-labels-idx1-ubyte, compressed or not."
        )
    return read_source(files, origin=str(path))


def find(folder: Path) -> Files:
    if not folder.is_dir():
        cause = "is a file" if folder.exists() else "does not exist"
        raise UserError(f"dataset.path={folder} {cause}. Give the folder that holds the IDX files.")
    files: Files = {}
    for file in sorted(folder.iterdir()):
        if file.is_file() and (match := _NAME.fullmatch(file.name)):
            split = "train" if match[1].lower() == "train" else "test"
            files.setdefault((split, match[2].lower()), file)
    return files


def read_source(files: Files, origin: str, class_names: tuple[str, ...] = ()) -> Source:
    splits = [split for split in ("train", "test") if any(split == key[0] for key in files)]
    train, *test = (_read_pair(files, split) for split in splits)
    return Source(
        train=train,
        test=test[0] if test else None,
        class_names=class_names or tuple(map(str, range(train.labels.max(initial=0) + 1))),
        max_value=255 if train.inputs.dtype == np.uint8 else 1,
        origin=origin,
    )


def _read_pair(files: Files, split: str) -> Examples:
    for kind, other in ("images", "labels"), ("labels", "images"):
        if (split, kind) not in files:
            raise UserError(f"{files[split, other]} has no {kind} file beside it. Put it there.")
    image_file, label_file = files[split, "images"], files[split, "labels"]
    images, labels = read(image_file), read(label_file)
    if images.ndim < 2 or not np.isfinite(images).all():
        raise UserError(f"{image_file} does not hold images of finite values. Check the file.")
    if labels.ndim != 1 or labels.dtype.kind == "f" or labels.max(initial=0) >= MAX_CLASSES:
        raise UserError(f"{label_file} does not hold class numbers below {MAX_CLASSES:,}.")
    if len(images) != len(labels):
        raise UserError(
            f"{image_file} has {len(images):,} images and {label_file.name} has "
            f"{len(labels):,} labels. Use files that belong together."
        )
    return Examples(images[..., None] if images.ndim == 3 else images, labels.astype(np.int64))


def read(file: Path) -> np.ndarray:
    try:
        with file.open("rb") as stored:
            # Browsers unpack a download and keep its name, so the content decides.
            packed = stored.peek(2)[:2] == b"\x1f\x8b"
            return _parse(gzip.open(stored) if packed else stored, file)  # type: ignore[arg-type]
    except (EOFError, zlib.error, gzip.BadGzipFile, struct.error) as error:
        raise UserError(f"{file} is cut off or damaged. Copy or download it again.") from error
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error


def _parse(stream: IO[bytes], file: Path) -> np.ndarray:
    zero, code, rank = struct.unpack(">HBB", stream.read(4))
    if zero or code not in _TYPES or not 0 < rank <= 8:
        raise UserError(f"{file} is not an IDX file. Copy or download it again.")
    shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
    dtype = np.dtype(_TYPES[code])
    if not (expected := math.prod(shape) * dtype.itemsize):
        raise UserError(f"{file} is empty. Copy or download it again.")
    # In pieces, so that a false header cannot make us allocate what it claims.
    content = bytearray()
    while len(content) <= expected and (piece := stream.read(_READ_BYTES)):
        content += piece
    if len(content) != expected:
        cause = "is cut off" if len(content) < expected else "is longer than its header says"
        raise UserError(
            f"{file} {cause}: {len(content):,} bytes of data, not {expected:,}. "
            "Copy or download it again."
        )
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
