"""Ropeway beside its peers, in turns. `make bench` runs it.

python benchmarks/speed.py [--rounds N] [--instructions FILE] [--texts FILE] [PART ...]
"""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from harness import COMMAND, ROOT, last_metrics, spread

from ropeway.devices.runtime import cpu_name
from ropeway.interpreter import environment
from ropeway.pipelines.system.processes import usable_cores
from ropeway.pipelines.tracking.client import QUIET

HERE = Path(__file__).resolve().parent
PEERS_PYTHON = str(ROOT / ".venv-peers/bin/python")
# With torchvision, which Lightning would import, and be slowed by.
VISION_PYTHON = str(ROOT / ".venv-oracles/bin/python")
EPOCH = "dataset=fashion_mnist dataset.image_size=32 train.epochs=1"
RATES, SEEDS, LIMIT = "0.003,0.01,0.02,0.03", "0,1", 6400
# Each model's batch, steps and data. The files hold images of 128×128.
STEADY = {
    "lenet5": (32, 4000, "fashion"),
    "resnet20": (128, 80, "fashion"),
    "resnet18": (32, 20, "images.npz"),
    "unet": (4, 60, "masks.npz"),
}
OTHERS = {
    "mlp": (128, 3000, "fashion"),
    "resnet_block": (128, 250, "fashion"),
    "resnet50": (16, 12, "images.npz"),
    "mobilenet_v2": (32, 32, "images.npz"),
    "vit": (32, 150, "images.npz"),
}
IMPORTED = {"resnet18": (32, 12), "convnext_atto": (32, 12), "efficientnet_b0": (32, 12)}
# What Ropeway asks of glibc's allocator while it trains.
KEPT_PAGES = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
}
Figures = dict[str, float]


@dataclass
class Bench:
    folder: Path
    rounds: int
    instructions: Path | None = None
    texts: Path | None = None

    def run(self, command: Sequence[str], place: str, cache: str = "warm") -> Figures:
        """Its seconds, its processes' peak memory together, and the figures that it prints."""
        (cwd := self.folder / place).mkdir(exist_ok=True)
        variables = os.environ | QUIET | {"ROPEWAY_CACHE": str(self.folder / cache)}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        peak, started = 0, time.perf_counter()
        with tempfile.TemporaryFile("w+") as output:
            process = psutil.Popen(command, cwd=cwd, env=variables, stdout=output, stderr=output)
            while True:
                with contextlib.suppress(psutil.TimeoutExpired):
                    code = process.wait(0.2)
                    break
                with contextlib.suppress(psutil.NoSuchProcess):
                    family = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(member.memory_info().rss for member in family))
            seconds = time.perf_counter() - started
            output.seek(0)
            text = output.read()
        if code not in (0, 2 * (place == "mistake")):
            raise subprocess.CalledProcessError(code, command, text) from RuntimeError(text)
        printed = re.findall(r"(?m)^(accuracy|speed) ([\d.]+)$", text)
        return {"seconds": seconds, "MiB": peak / 2**20} | {k: float(x) for k, x in printed}

    def ours(
        self, arguments: str, place: str = "ropeway", *, cold: bool = False, unit: str = "examples"
    ) -> Figures:
        if cold:
            shutil.rmtree(self.folder / "cold", ignore_errors=True)
        figures = self.run([*COMMAND, *arguments.split()], place, "cold" if cold else "warm")
        metrics = last_metrics(self.folder / place)
        names = {"speed": f"perf/{unit}_per_second", "accuracy": "test/accuracy"}
        return figures | {k: metrics[name] for k, name in names.items() if name in metrics}

    def peer(
        self, script: str, arguments: str = "", python: str = PEERS_PYTHON, *, tuned: bool = False
    ) -> Figures:
        with environment(KEPT_PAGES if tuned else {}):
            return self.run([python, str(HERE / "peers" / script), *arguments.split()], script)

    def compare(self, title: str, keys: Sequence[str], **entrants: Callable[[], Figures]) -> None:
        """Each is given as a multiple of the first one's figure in the same round."""
        results: dict[str, list[Figures]] = {name: [] for name in entrants}
        for _ in range(self.rounds):
            for name, measure in entrants.items():
                results[name].append(measure())
        first = next(iter(results.values()))
        print(f"\n{title}")
        for name, own in results.items():
            cells = []
            for key in keys:
                ratios = [a[key] / b[key] for a, b in zip(own, first, strict=True)]
                ratios = [1 / x for x in ratios] if key == "speed" else ratios
                style = ".2f" if key == "seconds" or own[0][key] < 10 else ",.0f"
                cells.append(f"{key} {spread([x[key] for x in own], style)}")
                cells += [f"ratio {spread(ratios, '.2f')}"] * (own is not first)
            accuracy = [f"accuracy {own[-1]['accuracy']:.3f}"] if "accuracy" in own[-1] else []
            print(f"  {name:<16}", "; ".join(cells + accuracy), flush=True)


def whole(bench: Bench) -> None:
    bench.ours(EPOCH)  # which makes the store and fills the cache
    for peer in "with_lightning.py", "with_keras.py":
        bench.peer(peer, "limit=32")
    bench.compare(
        "One epoch, validation, test and artifacts",
        ["seconds", "MiB"],
        ropeway=lambda: bench.ours(EPOCH),
        ropeway_cold=lambda: bench.ours(EPOCH, cold=True),
        lightning=lambda: bench.peer("with_lightning.py"),
        keras=lambda: bench.peer("with_keras.py"),
    )
    ours = f"-m {EPOCH} dataset.limit={LIMIT} optimizer.lr={RATES} seed={SEEDS} sweep.rerun=true"
    theirs = f"-m limit={LIMIT} lr={RATES} seed={SEEDS}"
    bench.ours(ours)
    bench.compare(
        "A sweep of 4 rates and 2 seeds",
        ["seconds"],
        ropeway=lambda: bench.ours(ours),
        ropeway_cold=lambda: bench.ours(ours, cold=True),
        lightning=lambda: bench.peer("with_lightning.py", theirs),
        keras=lambda: bench.peer("with_keras.py", theirs),
    )


def _write_images(bench: Bench) -> None:
    draw = np.random.default_rng(0).integers
    images = draw(256, size=(128, 128, 128, 3), dtype=np.uint8)
    np.savez(bench.folder / "images.npz", x=images, y=np.arange(128) % 10)
    np.savez(bench.folder / "masks.npz", x=images, y=draw(10, size=images.shape[:3], dtype="u1"))


def _steady(bench: Bench, models: dict[str, tuple[int, int, str]]) -> None:
    _write_images(bench)
    for model, (size, steps, data) in models.items():
        # Small splits for validation and the test, as scoring is no part of the figure.
        ours = "dataset=fashion_mnist dataset.val_fraction=0.002"
        if data != "fashion":
            data = str(bench.folder / data)
            ours = f"dataset=npz dataset.path={data} dataset.val_fraction=0 dataset.test_fraction=0"
        ours += f" model={model} train.batch_size={size} train.steps={steps}"
        theirs = f"{model} {size} {steps} {data}"
        bench.compare(
            f"Steady training of {model} at batch {size}, in images a second",
            ["speed", "MiB"],
            ropeway=partial(bench.ours, ours),
            pytorch=partial(bench.peer, "bare_torch.py", theirs, VISION_PYTHON),
            pytorch_tuned=partial(
                bench.peer, "bare_torch.py", f"{theirs} tuned", VISION_PYTHON, tuned=True
            ),
        )


def steady(bench: Bench) -> None:
    _steady(bench, STEADY)


def others(bench: Bench) -> None:
    _steady(bench, OTHERS)


def imported(bench: Bench) -> None:
    _write_images(bench)
    data = bench.folder / "images.npz"
    for name, (size, steps) in IMPORTED.items():
        ours = f"dataset=npz dataset.path={data} dataset.val_fraction=0 dataset.test_fraction=0"
        ours += f" train.batch_size={size} train.steps={steps}"
        peer = partial(bench.peer, "bare_torch.py", python=VISION_PYTHON)
        theirs = f"timm/{name} {size} {steps} {data}"
        own = {"own_model": partial(bench.ours, f"{ours} model={name}")} if name in STEADY else {}
        bench.compare(
            f"Steady training of timm's {name} at batch {size}, in images a second",
            ["speed", "MiB"],
            imported=partial(bench.ours, f"{ours} model=timm model.model_name={name}"),
            **own,
            pytorch=partial(peer, theirs),
            pytorch_tuned=partial(peer, f"{theirs} tuned", tuned=True),
        )


def stock(bench: Bench) -> None:
    def with_usual_allocator(arguments: str) -> Figures:
        with environment({"GLIBC_TUNABLES": ""}):
            return bench.ours(arguments)

    for model in "lenet5", "resnet20":
        size, steps, _ = STEADY[model]
        ours = f"dataset=fashion_mnist dataset.val_fraction=0.002 model={model}"
        bench.compare(
            f"Steady training of {model} without the native kernels, in images a second",
            ["speed", "MiB"],
            ropeway=partial(
                bench.ours, ours := f"{ours} train.batch_size={size} train.steps={steps}"
            ),
            usual_allocator=partial(with_usual_allocator, ours),
            not_native=partial(bench.ours, f"{ours} device.native=false"),
            stock_jax=partial(bench.peer, "bare_jax.py", f"{model} {size} {steps}", sys.executable),
        )


def _shakespeare(bench: Bench, steps: int) -> str:
    text = bench.folder / "text.txt"
    text.write_text("".join(random.Random(0).choices(string.printable[:65], k=2**20)))
    return f"experiment=shakespeare dataset.path={text} train.steps={steps} dataset.val_fraction=0"


def gpt(bench: Bench) -> None:
    text, ours = bench.folder / "text.txt", _shakespeare(bench, steps := 300)
    bench.compare(
        "Steady training of the GPT of experiment=shakespeare, in tokens a second",
        ["speed"],
        ropeway=lambda: bench.ours(ours, unit="tokens"),
        pytorch=lambda: bench.peer("torch_gpt.py", f"{text} {steps}"),
        pytorch_tuned=lambda: bench.peer("torch_gpt.py", f"{text} {steps}", tuned=True),
    )


def bf16(bench: Bench) -> None:
    _write_images(bench)
    images = f"dataset=npz dataset.path={bench.folder / 'images.npz'} dataset.test_fraction=0"
    models = {
        "the GPT of experiment=shakespeare": _shakespeare(bench, 300),
        "that GPT at a width of 512": f"{_shakespeare(bench, 40)} model.width=512 model.heads=8",
        "resnet18": f"{images} dataset.val_fraction=0 model=resnet18 train.steps=16",
    }
    for name, ours in models.items():
        bench.compare(
            f"Steady training of {name} in bf16, in examples a second",
            ["speed"],
            bf16=partial(bench.ours, f"{ours} train.precision=bf16"),
            fp32=partial(bench.ours, ours),
        )


def lora(bench: Bench) -> None:
    model, steps = "HuggingFaceTB/SmolLM2-135M-Instruct", 50
    if not (file := bench.instructions):
        draw = random.Random(0)
        texts = [
            " ".join(map(str, draw.choices(range(10), k=draw.randint(3, 14)))) for _ in range(2000)
        ]
        rows = [
            {"instruction": a, "input": "", "output": b}
            for a, b in zip(texts[::2], texts[1::2], strict=True)
        ]
        (file := bench.folder / "instructions.json").write_text(json.dumps(rows))
    ours = f"experiment=lora dataset.path={file.resolve()} train.steps={steps} train.batch_size=4"
    ours += " dataset.val_fraction=0 dataset.test_fraction=0"
    bench.compare(
        f"LoRA of rank 8 on {model} at batch 4 in fp32, in examples a second",
        ["speed", "MiB", "seconds"],
        ropeway=lambda: bench.ours(ours),
        peft=lambda: bench.peer(
            "with_peft.py", f"{model} {file.resolve()} 4 {steps}", VISION_PYTHON
        ),
    )


def text(bench: Bench) -> None:
    model, steps = "sentence-transformers/all-MiniLM-L6-v2", 100
    if not (file := bench.texts):  # as long as the questions of Banking77
        draw, words = random.Random(0), ["my", "card", "is", "late", "why", "was", "money", "sent"]
        counts = (min(80, 3 + round(draw.lognormvariate(2, 0.7))) for _ in range(10_000))
        rows = [f"{' '.join(draw.choices(words, k=n))},c{draw.randrange(77)}" for n in counts]
        (file := bench.folder / "texts.csv").write_text("\n".join(["text,category", *rows]))
    ours = f"dataset=table dataset.path={file.resolve()} dataset.label_column=category"
    ours += f" train.steps={steps} dataset.val_fraction=0 dataset.test_fraction=0"
    theirs = f"{model} {file.resolve()} 32 {steps}"
    bench.compare(
        f"Tuning {model} at batch 32 in fp32, in examples a second",
        ["speed", "MiB", "seconds"],
        ropeway=lambda: bench.ours(ours),
        transformers=lambda: bench.peer("with_transformers.py", theirs, VISION_PYTHON),
        by_length=lambda: bench.peer("with_transformers.py", f"{theirs} grouped", VISION_PYTHON),
    )


def inputs(bench: Bench) -> None:
    script, photos = str(HERE / "parts.py"), str(bench.folder / "photos")
    bench.run([sys.executable, script, "write_photos", photos], "parts")
    bench.compare(
        "224-pixel JPEGs with crop and flip, second epoch, one worker, in images a second",
        ["speed"],
        ropeway=lambda: bench.run([sys.executable, script, "feed", photos], "parts"),
        pytorch=lambda: bench.peer("torch_loader.py", photos),
    )


def augment(bench: Bench) -> None:
    for side, padding, steps in (32, 4, 400), (224, 16, 100):
        given = f"{side} {padding} {steps}"
        ours = [sys.executable, str(HERE / "parts.py"), "augment", *given.split()]
        bench.compare(
            f"Crop and flip of decoded {side}-pixel images, on all cores, in images a second",
            ["speed"],
            ropeway=lambda ours=ours: bench.run(ours, "parts"),
            torchvision=lambda given=given: bench.peer("torch_augment.py", given, VISION_PYTHON),
        )


def overhead(bench: Bench) -> None:
    def part(name: str) -> Figures:
        return bench.run([sys.executable, str(HERE / "parts.py"), name], "parts")

    bench.compare(
        "LeNet5's loop from end to end, in images a second",
        ["speed"],
        loop_alone=lambda: part("untracked"),
        all_tracked=lambda: part("tracked"),
    )


def start(bench: Bench) -> None:
    bench.compare(
        "Commands that do no work",
        ["seconds"],
        import_jax=lambda: bench.run([sys.executable, "-c", "import jax"], "start"),
        help=lambda: bench.run([*COMMAND, "--help"], "start"),
        cfg_job=lambda: bench.run([*COMMAND, "--cfg", "job"], "start"),
        mistake=lambda: bench.run([*COMMAND, "train.epoch=1"], "mistake"),
    )
    bench.ours("-m train.epochs=1 optimizer.lr=0.01,0.02 seed=0,1", "stored")
    bench.compare(
        "Commands that read the store, and one epoch of digits",
        ["seconds"],
        import_mlflow=lambda: bench.run([sys.executable, "-c", "import mlflow"], "start"),
        runs=lambda: bench.run([*COMMAND, "runs"], "stored"),
        compare=lambda: bench.run([*COMMAND, "compare"], "stored"),
        digits=lambda: bench.run([*COMMAND, "train.epochs=1"], "stored"),
    )


def growth(bench: Bench) -> None:
    bench.compare(
        "Ten times the steps",
        ["MiB"],
        steps_4000=lambda: bench.ours("model=mlp train.steps=4000 train.validate_every=400"),
        steps_40000=lambda: bench.ours("model=mlp train.steps=40000 train.validate_every=400"),
    )
    for count in 100, 1000:
        bench.ours("train.steps=1", f"store{count}")
        bench.run(
            [sys.executable, str(HERE / "parts.py"), "fill_store", str(count)], f"store{count}"
        )
    bench.compare(
        "Ten times the runs in the store, for a run of one step",
        ["seconds", "MiB"],
        runs_100=lambda: bench.ours("train.steps=1", "store100"),
        runs_1000=lambda: bench.ours("train.steps=1", "store1000"),
    )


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
