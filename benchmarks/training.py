"""The parts of `speed.py` that time training, beside the same models in other frameworks."""

import json
import random
import string
import sys
from functools import partial

import numpy as np
from turns import VISION_PYTHON, Bench, Figures

from ropeway.interpreter import environment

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
