"""The parts of `speed.py` that time what surrounds training: inputs, tracking and starting."""

import sys

from harness import COMMAND
from turns import HERE, VISION_PYTHON, Bench, Figures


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
    def part(*arguments: str) -> Figures:
        return bench.run([sys.executable, str(HERE / "parts.py"), *arguments], "parts")

    bench.compare(
        "LeNet5's loop from end to end, in images a second",
        ["speed"],
        loop_alone=lambda: part("untracked"),
        all_tracked=lambda: part("tracked"),
        with_a_callback=lambda: part("tracked", "+callbacks.idle._target_=parts.Idle"),
    )


def start(bench: Bench) -> None:
    bench.compare(
        "Commands that do no work",
        ["seconds"],
        import_jax=lambda: bench.run([sys.executable, "-c", "import jax"], "start"),
        help=lambda: bench.run([*COMMAND, "--help"], "start"),
        cfg_job=lambda: bench.run([*COMMAND, "--cfg", "job"], "start"),
        mistake=lambda: bench.run([*COMMAND, "train.epoch=1"], "start", exit_code=2),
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
    bench.ours("model=mlp train.steps=400")  # or the first figure would be the compiler's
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
