"""Ropeway beside its peers, in turns. `make bench` runs it.

python benchmarks/speed.py [--rounds N] [--instructions FILE] [--texts FILE] [PART ...]
"""

import argparse
import tempfile
from pathlib import Path

from overheads import augment, growth, inputs, overhead, start
from training import bf16, gpt, imported, lora, others, steady, stock, text, whole
from turns import Bench

from ropeway.devices.runtime import cpu_name
from ropeway.pipelines.system.processes import usable_cores


def main() -> None:
    every = whole, steady, others, imported, stock, gpt, bf16, lora, text, inputs, augment
    parts = {part.__name__: part for part in (*every, overhead, start, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; the default is all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--instructions", type=Path, help="for lora: JSON in Alpaca's form")
    parser.add_argument("--texts", type=Path, help="for text: a CSV file with text and category")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {usable_cores()} cores. Median (range) of {arguments.rounds} rounds.")
    print("A ratio says how many times as long, or as much, it takes as the first line.")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.parts or parts:
            parts[name](
                Bench(Path(folder), arguments.rounds, arguments.instructions, arguments.texts)
            )


if __name__ == "__main__":
    main()
