"""Features compose: every pair of choices works together, or is refused before a run is made."""

import itertools
import random
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.driving import needs_mindspore, ropeway, runs
from tests.support.own import PLAIN

MODELS = {
    "lenet5": "model=lenet5",
    "mlp": "model=mlp optimizer=adam",
    "resnet": "model=resnet18 model.blocks=[1] model.width=4",
    "own": PLAIN,
}
DATASETS = {
    "synthetic": "dataset=synthetic dataset.shape=[8,8,3] dataset.labels=one_hot",
    "npz": "dataset=npz dataset.path=data.npz",
    "csv": "dataset=table dataset.path=data.csv dataset.label_column=0",
    "images": "dataset=image_folder dataset.path=images dataset.val_fraction=0.3",
}
PIPELINES = {
    "train": "",
    "evaluate": "from_run=first",
    "predict": "from_run=first input=new.npy",
    "export": "from_run=first",
    "parity": "pipeline.steps=1 pipeline.operators=none",
    "benchmark": "pipeline.steps=2 pipeline.warmup=0",
    "audit": "",
    "release": "pipeline.threshold=0",
}
FACTORS = {
    "pipeline": list(PIPELINES),
    "model": list(MODELS),
    "dataset": list(DATASETS),
    "device": ["cpu", "interpreter", "openvino", "mindspore_cpu"],
    "parallel": ["single", "data", "fsdp"],
    "precision": ["fp32", "bf16", "fp16"],
    "way": ["once", "resumed", "swept"],
}


def is_refused(row):
    """As docs/devices.md says."""
    device, precision = row.get("device"), row.get("precision", "fp32")
    return device == "openvino" and (
        row.get("parallel", "single") != "single" or precision != "fp32"
    )


def pairwise():
    """Rows that work cover every pair that can, so that no refusal hides another pair."""
    rows = [dict(zip(FACTORS, x, strict=True)) for x in itertools.product(*FACTORS.values())]
    random.Random(0).shuffle(rows)
    pairs = [
        (row, {*itertools.combinations(row.items(), 2)}) for row in rows if not is_refused(row)
    ]
    left = set().union(*(own for _, own in pairs))
    while left:
        row, own = max(pairs, key=lambda entry: len(entry[1] & left))
        left -= own
        yield row


ROWS = list(pairwise())
QUICK = [row for row in ROWS if row["device"] == "cpu" and row["pipeline"] != "release"][:3]


def write_data(name):
    inputs = np.random.default_rng(0).integers(0, 256, (64, 8, 8, 3), np.uint8)
    labels = np.arange(64) % 2
    np.savez("data.npz", x=inputs, y=labels)
    np.savetxt("data.csv", np.c_[labels, inputs[..., 0].reshape(64, -1)], "%d", ",")
    for number, image in enumerate(inputs):
        Path(f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{number % 2}/{number}.png")
    np.save("new.npy", {"synthetic": inputs / 255, "csv": inputs[..., :1]}.get(name, inputs)[:3])


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=[pytest.mark.thorough] * (row not in QUICK)) for row in ROWS],
    ids=lambda row: "-".join(row.values()),
)
def test_a_combination_works(row, mlflow):
    if row["device"] == "mindspore_cpu":
        needs_mindspore()
    write_data(row["dataset"])
    place = "device={device} parallel={parallel}".format_map(row)
    experiment = f"{MODELS[row['model']]} {DATASETS[row['dataset']]} train.batch_size=16 "
    experiment += f"train.precision={row['precision']} train.steps=2"
    command = f"pipeline={row['pipeline']} {PIPELINES[row['pipeline']]} {place}"
    if "from_run" in command or row["way"] == "resumed":
        ropeway(f"{experiment} tracking.run_name=first")
    if row["way"] == "resumed":
        ropeway(f"resume first train.steps=3 {place}")
    if "from_run" not in command:
        command += f" {experiment}"
    if (row["pipeline"], row["way"]) != ("train", "resumed"):
        ropeway(f"-m {command} seed=range(1)" if row["way"] == "swept" else command)
    assert {run.info.status for run in runs(mlflow)} == {"FINISHED"}
    used = {run.data.tags.get("device.actual") for run in runs(mlflow)}
    assert row["device"] in used or row["pipeline"] in ("audit", "export")


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    [
        "device=openvino parallel=data",
        "device=openvino train.precision=fp16",
    ],
)
def test_the_others_are_refused_with_the_reason(pair, tmp_path):
    if "mindspore" in pair:
        needs_mindspore()
    assert re.match(f"Error: {pair.split()[0]} (has one|cannot do)", ropeway(pair, code=2).stderr)
    assert not list(tmp_path.iterdir())
