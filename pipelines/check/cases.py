"""The experiments of the check: one for each shipped model, on made-up data."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ropeway.errors import UserError, suggest

_SHARED = "dataset.val_fraction=0 dataset.test_fraction=0 train.epochs=1 train.batch_size=8"
_PHOTOS, _ICONS = "dataset=npz dataset.path={photos}", "dataset=npz dataset.path={icons}"
_GPT = "dataset=text model=gpt optimizer=adamw optimizer.lr=0.001 model.layers=2 model.width=64"
_BASE = "model.layers=6 model.width=768 model.heads=12"  # half of the usual base models' layers


@dataclass(frozen=True)
class Case:
    """One model's overrides. `{name}` in them stands for the path of a made-up file."""

    small: str  # enough to reach each kind of layer
    large: str  # what changes for timing an accelerator, in at most 4 GiB

    def overrides(self, files: dict[str, Path], *, large: bool = False) -> list[str]:
        """Returns the overrides, in which a later key replaces an earlier one."""
        lines = f"{_SHARED} {self.small} {self.large * large}".split()
        quoted = {name: f"'{path}'" for name, path in files.items()}
        return [*{x.partition("=")[0]: x.format_map(quoted) for x in lines}.values()]


CASES = {
    "lenet5": Case(f"{_ICONS} model=lenet5", "train.batch_size=256"),
    "mlp": Case(f"{_ICONS} model=mlp", "train.batch_size=256"),
    "resnet": Case(
        f"{_PHOTOS} model=resnet18 model.blocks=[1,1] augment.crop=4 augment.flip=true",
        "model.blocks=[2,2,2,2] train.batch_size=128",
    ),
    # Untrained, all seven stages would magnify rounding until it looked like a fault.
    "mobilenet_v2": Case(
        f"{_PHOTOS} model=mobilenet_v2 model.stages=2", "model.stages=7 train.batch_size=64"
    ),
    "unet": Case(
        "dataset=npz dataset.path={masks} model=unet model.levels=2",
        "model.levels=3 model.width=64 train.batch_size=32",
    ),
    "vit": Case(
        f"{_PHOTOS} model=vit model.layers=2",  # its tokens are odd in number
        f"{_BASE} model.patch=16 train.batch_size=32",
    ),
    "gpt": Case(
        f"{_GPT} dataset.path={{prose}} dataset.context=64", f"{_BASE} dataset.context=1024"
    ),
    "packed_lora": Case(
        f"{_GPT} dataset.path={{chats}} model.kv_heads=2 model.lora.rank=4 model.remat=true",
        f"{_BASE} train.batch_size=64",
    ),
    "bert": Case(
        "dataset=table dataset.path={table} dataset.label_column=label dataset.text_columns=[text] "
        "model=bert model.pretrained=false",
        f"{_BASE} train.batch_size=128",
    ),
    "tabular": Case(
        "dataset=synthetic dataset.shape=[20] dataset.classes=3 model=tabular",
        "train.batch_size=256",
    ),
    "mixed": Case(f"{_PHOTOS} model=mixed", "train.batch_size=128"),
    "imported": Case(
        f"{_PHOTOS} model=timm model.model_name=test_convnext", "train.batch_size=128"
    ),
}


def chosen(names: Sequence[str]) -> dict[str, Case]:
    """Returns the named cases, or else all that this installation can run."""
    for name in names:
        if name not in CASES:
            raise UserError(f"--models has no {name}. {suggest(name, CASES)}")
    usable = [name for name in CASES if name != "imported" or find_spec("timm")]
    return {name: CASES[name] for name in names or usable}


def write_files(folder: Path, *, large: bool) -> dict[str, Path]:
    """Writes the data that the cases read, and returns the files by name."""
    random, side = np.random.RandomState(0), 224 if large else 64
    words = ["".join(random.choice([*"abcdefghijklmnop"], 5)) for _ in range(200)]

    def text(fewest: int, most: int) -> str:
        return " ".join(random.choice(words, random.randint(fewest, most + 1)))

    def chat() -> str:
        return json.dumps({"instruction": text(2, 8), "output": text(2, 8)})

    folder.mkdir()
    # Each class has a colour, or the gradients would be sums of noise, in which rounding is large.
    classes = np.arange(256) % 3
    images = random.randint(128, size=(256, side, side, 3), dtype="u1")
    images += 127 * np.eye(3, dtype="u1")[classes, None, None]
    np.savez(folder / "photos.npz", x=images, y=classes)
    np.savez(folder / "icons.npz", x=images[:, :32, :32], y=classes)
    np.savez(folder / "masks.npz", x=images[:, ::2, ::2], y=images[:, ::2, ::2, 0] // 64)
    (folder / "prose.txt").write_text(text(8000, 8000))
    (folder / "chats.jsonl").write_text("\n".join(chat() for _ in range(256)))
    # The texts' lengths differ, but so little that all batches have one shape.
    rows = (f"{text(52, 60)},{random.rand():.3f},{'abc'[n % 3]}" for n in range(256))
    (folder / "table.csv").write_text("\n".join(["text,amount,label", *rows]))
    return {file.stem: file for file in folder.iterdir()}
