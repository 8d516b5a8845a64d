"""Imports architectures of timm that are drawn at random, and says which pass their proof.

python benchmarks/imports.py --count 30 --seed 0
"""

import argparse
import random
import time
from collections.abc import Iterator

import jax
import numpy as np
import timm
import torch

from ropeway.errors import UserError
from ropeway.models.pytorch.adapter import Adapter, Inputs
from ropeway.models.pytorch.exporting import export
from ropeway.pipelines.assembly.proof import prove

SMALL_SIDE = 96  # for the architectures that take any size


def drawn(seed: int, most_parameters: float) -> Iterator[str]:
    """Yields the architectures in a random order, without those that are too large for a laptop."""
    names = [name for name in timm.list_models() if not name.startswith("test_")]
    for name in random.Random(seed).sample(names, len(names)):
        with torch.device("meta"):
            size = sum(x.numel() for x in timm.create_model(name).parameters())
        if size <= most_parameters:
            yield name


def imported(name: str) -> None:
    """Exports and proves one architecture, with dropout."""
    torch.manual_seed(0)
    module = timm.create_model(name, num_classes=10, drop_rate=0.1)
    stated = module.pretrained_cfg
    is_fixed = stated.get("fixed_input_size") or stated.get("min_input_size")
    sides = stated["input_size"][1:] if is_fixed else (SMALL_SIDE, SMALL_SIDE)
    images = np.random.RandomState(0).standard_normal((3, *sides, 3)).astype(np.float32)
    inputs = Inputs({"inputs": images})
    adapter = Adapter.fitted_to(module, inputs, name)
    prove(export(adapter, inputs, name, any_length=False), adapter, inputs, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="architectures to try in place of a draw")
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--most-parameters", type=float, default=50e6)
    options = parser.parse_args()
    draw = zip(range(options.count), drawn(options.seed, options.most_parameters), strict=False)
    names, passed = options.names or [name for _, name in draw], 0
    for name in names:
        start, verdict = time.monotonic(), "imports"
        try:
            imported(name)
            passed += 1
        except UserError as error:
            verdict = f"is refused: {error}"
        print(f"{name} ({time.monotonic() - start:.0f} s) {verdict}", flush=True)
        jax.clear_caches()
    print(f"{passed} of {len(names)} import.")


if __name__ == "__main__":
    main()
