"""Whole commands on large made-up data: their time and their peak memory.

python benchmarks/large_data.py [images] [tables] [text]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import ropeway
from PIL import Image

from ropeway.devices.runtime import cpu_name


def twice(title: str, folder: Path, arguments: str) -> None:
    """Prints a command's cost with an empty cache, and with the cache that this leaves."""
    with tempfile.TemporaryDirectory() as cache:
        first, again = (ropeway(folder, arguments, Path(cache)) for _ in range(2))
    print(f"{title}: first run {first}; again {again}", flush=True)


def images(folder: Path) -> None:
    """One epoch of a small MLP on 10,000 to 100,000 JPEG files."""
    run = "dataset=image_folder dataset.path=data dataset.image_size=64 train.epochs=1"
    random, made = np.random.default_rng(0), 0
    for count in 10_000, 40_000, 100_000:
        for number in range(made, made := count):
            label = number % 10
            pixels = random.integers(0, 200, (9, 12, 3), np.uint8) + 5 * label
            (own := folder / "data" / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).resize((96, 72)).save(own / f"{number}.jpg")
        twice(f"{count:,} files", folder, f"{run} model=mlp model.hidden=[32]")


def tables(folder: Path) -> None:
    """The shortest command on a long table with many categories, and on a wide table."""
    random = np.random.default_rng(0)
    long, wide = (
        pd.DataFrame(random.normal(size=shape).round(3)).add_prefix("x")
        for shape in [(1_000_000, 8), (3000, 5000)]
    )
    long["shop"] = [f"shop{number}" for number in random.integers(100_000, size=len(long))]
    for table in long, wide:
        is_sold = table.x0 * table.x1 + table.x2 + random.normal(size=len(table)) > 0
        table.assign(label=np.where(is_sold, "yes", "no")).to_csv(folder / "table.csv", index=False)
        cost = ropeway(folder, "dataset=table dataset.path=table.csv dataset.label_column=label")
        print("{:,} rows of {:,} columns:".format(*table.shape), cost, flush=True)


def text(folder: Path) -> None:
    """One step of a small GPT on 40 MB of made-up words, with SmolLM2's tokenizer."""
    random = np.random.default_rng(0)
    letters = [*"etaoinshrdlu"]
    words = np.array(["".join(random.choice(letters, x)) for x in random.integers(2, 7, 5000)])
    with (folder / "text.txt").open("w") as file:
        while file.tell() < 40e6:
            file.writelines(" ".join(x) + "\n" for x in random.choice(words, (10_000, 12)).tolist())
    run = "dataset=text dataset.path=text.txt dataset.tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct"
    run += " dataset.val_fraction=0 dataset.test_fraction=0 model=gpt model.layers=1 model.width=16"
    twice("40 MB of text", folder, f"{run} train.steps=1 train.batch_size=1")


def main() -> None:
    parts = {part.__name__: part for part in (images, tables, text)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; the default is all")
    print(f"On {cpu_name()}")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
