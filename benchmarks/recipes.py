"""The scores of docs/recipes.md, with the time and memory that each command takes.

python benchmarks/recipes.py [--verbose] FOLDER [RECIPE ...]

The folder holds the files that `RECIPES` names. A recipe whose data is absent is skipped.
"""

import argparse
import re
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import last_metrics, ropeway
from peers import fashion
from PIL import Image
from sklearn.datasets import load_digits

from ropeway.devices.runtime import cpu_name
from ropeway.pipelines.system.processes import usable_cores


class Recipe(NamedTuple):
    overrides: str  # in which {NAME} is a file or a folder of the data
    metric: str = "test/accuracy"
    repeated: str = "seed"  # the setting that takes each of `repeats` values
    repeats: int = 1


def over_splits(overrides: str, metric: str) -> Recipe:
    return Recipe(overrides, metric, "dataset.split_seed", 5)


FASHION = "dataset=fashion_mnist"
TRANSFER = "experiment=transfer dataset.path={garments}"
BANKING = "dataset=table dataset.path={banking77} dataset.label_column=category"
EMOTIONS = "dataset=table dataset.path={emotions.csv} dataset.label_column=[-6,-5,-4,-3,-2,-1]"
RARE = "dataset=npz dataset.path={rare_digits.npz} model=mlp"
RECIPES = {
    "digits": Recipe("", repeats=5),
    "epoch": Recipe(f"{FASHION} train.epochs=1"),
    "quickstart_mlp": Recipe(f"experiment=quickstart_mlp {FASHION}"),
    "lenet_mnist": Recipe(f"experiment=lenet_mnist {FASHION}"),
    "mnist": Recipe("experiment=lenet_mnist dataset=idx dataset.path={mnist}"),
    "lenet_broadcast": Recipe(f"experiment=lenet_broadcast {FASHION}"),
    "resnet_block": Recipe("experiment=resnet_block", "train/loss"),
    "transfer": Recipe(TRANSFER),
    "transfer18": Recipe(f"{TRANSFER} model=resnet18"),
    "scratch18": Recipe(
        f"{TRANSFER} model=resnet18 model.pretrained=false pipeline=train train.epochs=5 "
        "dataset.image_size=224 optimizer.lr=0.003"
    ),
    "diabetes": over_splits("dataset=diabetes model=mlp", "test/r2"),
    "emotions": over_splits(f"{EMOTIONS} model=mlp", "test/micro_f1"),
    "emotions_adam": over_splits(f"{EMOTIONS} model=mlp optimizer=adam", "test/micro_f1"),
    "membrane": over_splits(
        "dataset=image_masks dataset.path={membrane} dataset.image_size=128 model=unet "
        "optimizer=adam train.batch_size=4 train.steps=300 augment.flip=true",
        "test/miou",
    ),
    "penguins": over_splits(
        "dataset=table dataset.path={penguins.csv} dataset.label_column=species model=mlp",
        "test/accuracy",
    ),
    "rare": Recipe(RARE, "test/balanced_accuracy", repeats=5),
    "rare_weighted": Recipe(
        f"{RARE} train.class_weights=balanced", "test/balanced_accuracy", repeats=5
    ),
    "rare_sampled": Recipe(f"{RARE} train.sampling=balanced", "test/balanced_accuracy", repeats=5),
    "banking77": Recipe(BANKING),
    "banking77_frozen": Recipe(f"{BANKING} model.freeze=[body] train.epochs=20"),
    "reviews": Recipe(
        "dataset=table dataset.path={reviews} 'dataset.label_column=Recommended IND' "
        "dataset.ignore_columns=[Rating]",
        "test/roc_auc",
    ),
    "shakespeare": Recipe(
        "experiment=shakespeare dataset.path={tiny_shakespeare.txt*}", "best/val/loss"
    ),
    "lora": Recipe("experiment=lora dataset.path={tiny_shakespeare.txt*}", "best/val/loss"),
    "chats": Recipe(
        "experiment=lora train.epochs=1 dataset.path={sharegpt_form.json*}", "best/val/loss"
    ),
    "dpo": Recipe("experiment=dpo dataset.path={preferences.json*}"),
}


def write_garments(folder: Path) -> None:
    """Writes 400, 200 and 1,000 of Fashion-MNIST's images as files, in a folder for each class."""
    parts = {"train": ("train", range(400)), "val": ("train", range(400, 600))}
    for split, (source, rows) in (parts | {"test": ("t10k", range(1000))}).items():
        images, labels = fashion.read(source)
        for row in rows:
            (place := folder / split / str(labels[row])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.asarray(images[row])).save(place / f"{row}.png")


def write_rare_digits(file: Path) -> None:
    """Writes digits with 100 examples each of five classes to train on, and 2 each of the rest."""
    images, labels = load_digits().images, load_digits().target
    rows = [np.flatnonzero(labels == digit) for digit in range(10)]
    splits = {
        "train": [x[: 100 if digit < 5 else 2] for digit, x in enumerate(rows)],
        "val": [x[100:120] for x in rows],
        "test": [x[120:] for x in rows],
    }
    arrays = {}
    for name, parts in splits.items():
        chosen = np.concatenate(parts)
        arrays |= {f"x_{name}": images[chosen], f"y_{name}": labels[chosen]}
    np.savez(file, **arrays)


WRITERS = {"garments": write_garments, "rare_digits.npz": write_rare_digits}


def report(recipe: Recipe, data: Path, work: Path, *, verbose: bool) -> str:
    overrides = recipe.overrides
    for name in re.findall(r"{(.*?)}", overrides):
        if name in WRITERS:
            WRITERS[name](work / name)
        if not (found := [*work.glob(name), *data.rglob(name)]):
            return f"skipped, as {data} has no {name}"
        overrides = overrides.replace(f"{{{name}}}", str(found[0]))
    costs, runs = [], []
    for value in range(recipe.repeats):
        costs.append(ropeway(work, f"{overrides} {recipe.repeated}={value}"))
        runs.append(last_metrics(work, recipe.metric))
        if verbose:
            print(costs[-1].output)
    scores = [metrics[recipe.metric] for metrics in runs]
    text = f"{recipe.metric} {statistics.fmean(scores):.3f}"
    if recipe.repeats > 1:
        text += f" ± {statistics.stdev(scores):.3f} ({', '.join(f'{x:.3f}' for x in scores)})"
    for name in recipe.metric.replace("test/", "best/val/"), f"baseline/words/{recipe.metric}":
        if name != recipe.metric and name in runs[0] and recipe.repeats == 1:
            text += f", {name} {runs[0][name]:.3f}"
    return f"{text}; {costs[0]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("recipes", nargs="*", help=f"of {', '.join(RECIPES)}; the default is all")
    parser.add_argument("--verbose", action="store_true", help="print each run's whole report")
    arguments = parser.parse_args()
    data = arguments.folder.resolve()
    print(f"{cpu_name()}, {usable_cores()} cores.")
    for name in arguments.recipes or RECIPES:
        with tempfile.TemporaryDirectory() as work:
            result = report(RECIPES[name], data, Path(work), verbose=arguments.verbose)
        print(f"{name:<18}{result}", flush=True)


if __name__ == "__main__":
    main()
