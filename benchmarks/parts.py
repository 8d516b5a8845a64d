"""Parts of Ropeway on their own, each in a process that speed.py starts: FUNCTION [ARGUMENT]."""

import sqlite3
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from harness import journals, metric_records
from PIL import Image

from ropeway.conf.composer import Composer
from ropeway.devices.choose import opened
from ropeway.pipelines.cli.main import main
from ropeway.pipelines.scheduling.runner import build_stage
from ropeway.pipelines.training import loop
from ropeway.pipelines.training.events import Event, Logged

PHOTOS = 2048
# The clock starts once the courier has loaded MLflow, and covers two checkpoints: many more than by
# default.
FIRST_STEP, LAST_STEP = 12_000, 24_000
LOOP = f"dataset=fashion_mnist dataset.val_fraction=0 train.steps={LAST_STEP}"
LOOP += " train.checkpoint_every=6000"


@contextmanager
def built_stage(overrides: str) -> Iterator[Any]:
    with opened(job := Composer().job(overrides.split())) as devices:
        yield build_stage(job, *devices)


def write_photos(folder: str) -> None:
    from sklearn.datasets import load_sample_images

    photos, random = load_sample_images().images, np.random.default_rng(0)
    for number in range(PHOTOS):
        (place := Path(folder, str(number % 2))).mkdir(parents=True, exist_ok=True)
        top, left = random.integers(200), random.integers(400)
        window = photos[number % 2][top : top + 224, left : left + 224]
        Image.fromarray(window).save(place / f"{number}.jpg", quality=90)


def feed(folder: str) -> None:
    data = (
        f"dataset=image_folder dataset.path={folder} dataset.val_fraction=0 dataset.test_fraction=0"
    )
    with built_stage(f"{data} model=resnet_block augment.crop=16 augment.flip=true") as stage:
        steps = stage.batches.steps_per_epoch
        for epoch in range(2):
            started = time.perf_counter()
            for step in range(epoch * steps, (epoch + 1) * steps):
                stage.batches.chunk(range(step, step + 1))
    print("speed", PHOTOS / (time.perf_counter() - started))


def augment(side: str, padding: str, steps: str) -> None:
    shape = 1024, int(side), int(side), 3
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    np.savez("decoded.npz", x=pixels, y=np.arange(len(pixels)) % 2)
    data = "dataset=npz dataset.path=decoded.npz dataset.val_fraction=0 dataset.test_fraction=0"
    changes = f"augment.crop={padding} augment.flip=true train.batch_size=128"
    with built_stage(f"{data} model=resnet_block {changes}") as stage:
        started = time.perf_counter()
        for step in range(int(steps)):
            stage.batches.chunk(range(step, step + 1))
    print("speed", 128 * int(steps) / (time.perf_counter() - started))


def _print_speed(seconds_by_step: dict[int, float]) -> None:
    seconds = seconds_by_step[LAST_STEP] - seconds_by_step[FIRST_STEP]
    print("speed", 32 * (LAST_STEP - FIRST_STEP) / seconds)


def untracked() -> None:
    with built_stage(LOOP) as stage:
        stage.trainer.start(stage.trainer.step.initial_state(stage.assembly.weights()))
        events = loop.train(stage.trainer, stage.batches, loop.Progress(), pauses=(FIRST_STEP,))
        _print_speed({x.step: time.perf_counter() for x in events if isinstance(x, Logged)})


class Idle:
    """A user's callback that does nothing."""

    def __call__(self, event: Event) -> None:
        pass


def tracked(*overrides: str) -> None:
    if code := main([*LOOP.split(), *overrides]):
        sys.exit(code)
    records = metric_records(journals(Path())[0])
    _print_speed({x["step"]: x["time"] / 1000 for x in records if "train/loss" in x["values"]})


def fill_store(count: str) -> None:
    """Copies the store's one run, with its params, tags and metrics."""
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        ((original,),) = database.execute("SELECT run_uuid FROM runs")
        for copy in [uuid.uuid4().hex for _ in range(int(count) - 1)]:
            for table in "runs", "params", "tags", "metrics", "latest_metrics":
                columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
                values = ", ".join(":new" if x == "run_uuid" else f'"{x}"' for x in columns)
                query = f"INSERT INTO {table} SELECT {values} FROM {table} WHERE run_uuid = :old"
                database.execute(query, {"new": copy, "old": original})


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
