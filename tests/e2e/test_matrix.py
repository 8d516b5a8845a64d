"""Features compose: every pair of choices learns together, or is refused before a run is made."""

import itertools
import random
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.support import tickets
from tests.support.driving import needs_mindspore, ropeway, runs
from tests.support.texts import SMALL_GPT


@dataclass(frozen=True)
class Problem:
    """An easy thing to learn, and a test score that no constant guess comes near."""

    overrides: str
    metric: str
    bar: float
    new: str  # the file or folder to predict for
    new_examples: int = 3
    sign: int = 1  # -1 if lower is better


ARRAYS = "dataset=npz dataset.path=images.npz"
TABLE = "dataset=table dataset.path=table.csv dataset.label_column"
OWN = "model=mlp model._target_=tests.support.own_tasks.Linear ~model.hidden ~model.dropout"
SMALL = "model.layers=1 model.width=16"
PROBLEMS = {
    "lenet5": Problem(
        "model=lenet5 dataset=image_folder dataset.path=images", "accuracy", 0.9, "new"
    ),
    "resnet": Problem(
        f"model=resnet18 model.blocks=[1] model.width=4 {ARRAYS}", "accuracy", 0.9, "new.npy"
    ),
    "vit": Problem(f"model=vit {SMALL} model.patch=4 {ARRAYS}", "accuracy", 0.9, "new.npy"),
    "regression": Problem(
        f"model=tabular {SMALL} model.dropout=0 optimizer.lr=0.03 schedule.warmup_steps=5 "
        f"{TABLE}=sum dataset.ignore_columns=[p,q]",
        "r2",
        0.8,
        "new.csv",
    ),
    "multilabel": Problem(
        f"{OWN} optimizer.lr=0.1 {TABLE}=[p,q] dataset.ignore_columns=sum",
        "micro_f1",
        0.85,
        "new.csv",
    ),
    "segmentation": Problem(
        "model=unet model.width=4 model.levels=2 dataset=image_masks dataset.path=cells",
        "miou",
        0.8,
        "new",
    ),
    "text": Problem(
        f"model=bert model.pretrained=false {SMALL} schedule.warmup_steps=5 {tickets.TABLE} "
        "dataset.text_columns=body",
        "accuracy",
        0.9,
        "tickets.csv",
        new_examples=240,
    ),
    "language": Problem(
        f"{SMALL_GPT} dataset=text dataset.path=story.txt dataset.context=16",
        "loss",
        0.2,
        "",
        sign=-1,
    ),
}
STEPS, STORY = 80, "abcdefgh"
RECIPE = "optimizer=adam optimizer.lr=0.01 train.batch_size=16 train.validate_every=40"
PIPELINES = {
    "train": "",
    "evaluate": "from_run=first",
    "predict": "from_run=first pipeline.output=answers.csv",
    "export": "from_run=first",
    "parity": "pipeline.steps=1 pipeline.operators=none",
    "benchmark": "pipeline.steps=2 pipeline.warmup=0",
    "audit": "",
    "release": "",
}
FACTORS = {
    "pipeline": list(PIPELINES),
    "problem": list(PROBLEMS),
    "device": ["cpu", "interpreter", "openvino", "mindspore_cpu"],
    "parallel": ["single", "data", "fsdp"],
    "precision": ["fp32", "bf16", "fp16"],
    "way": ["once", "resumed", "swept"],
}


def is_refused(row):
    """As docs/devices.md says."""
    return row["device"] == "openvino" and (row["parallel"], row["precision"]) != ("single", "fp32")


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


def write_data():
    """Bright and dark images, their bright pixels, sums and signs, topics, and a refrain."""
    random = np.random.default_rng(0)
    labels = np.arange(240) % 2
    masks = random.random((240, 8, 8)) < np.where(labels, 0.8, 0.2)[:, None, None]
    images = (150 * masks[..., None] + random.integers(0, 100, (240, 8, 8, 3))).astype(np.uint8)
    np.savez("images.npz", x=images, y=labels)
    np.save("new.npy", images[:3])
    for number, (image, mask, label) in enumerate(zip(images, masks, labels, strict=True)):
        pictures = {f"images/{label}": image, "cells/images": image, "cells/masks": np.uint8(mask)}
        for folder, picture in (pictures | ({"new": image} if number < 3 else {})).items():
            Path(folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(f"{folder}/{number}.png")
    amounts = random.choice([-1, 1], (240, 3)) * random.uniform(0.7, 1.3, (240, 3))
    table = pd.DataFrame(amounts.round(3), columns=[*"abc"])
    table.head(3).to_csv("new.csv", index=False)
    answers = {"sum": table.sum(axis=1), "p": 1 * (table.a > 0), "q": 1 * (table.b > 0)}
    table.assign(**answers).to_csv("table.csv", index=False)
    tickets.write_tickets(count=240, longest=5)
    Path("story.txt").write_text(STORY * 1000)


def check(row, mlflow, **options):
    """Runs a row's commands, and checks what each of its runs has found."""
    if row["device"] == "mindspore_cpu":
        needs_mindspore()
    write_data()
    problem, pipeline = PROBLEMS[row["problem"]], row["pipeline"]
    place = "device={device} parallel={parallel}".format_map(row)
    experiment = f"{RECIPE} {problem.overrides} train.precision={row['precision']}"
    command = f"pipeline={pipeline} {PIPELINES[pipeline]} {place}"
    if pipeline == "predict":
        command += f" input={problem.new}"
    if is_generating := pipeline == "predict" and not problem.new:
        command = (
            f"pipeline=generate from_run=first pipeline.prompt=abc pipeline.temperature=0 {place}"
        )
    if pipeline == "release":
        threshold = problem.bar - problem.sign / 10  # the validation split is small
        command += f" pipeline.metric={problem.metric} pipeline.threshold={threshold:g}"
    # On several devices the interpreter takes seconds for a step, so it only finishes the training.
    is_slow, trains = row["device"] == "interpreter", pipeline in ("train", "release")
    if is_slow and trains:
        command += f" {experiment} model.pretrained=first train.steps=2"
    elif "from_run" not in command:
        command += f" {experiment} train.steps={STEPS}"

    if row["way"] == "resumed":
        begun = f"train.steps={STEPS - 2 if is_slow else STEPS // 2} schedule.horizon={STEPS}"
        ropeway(f"{experiment} {begun} tracking.run_name=first", **options)
        ropeway(f"resume first train.steps={STEPS} {place}", **options)
    elif "=first" in command:
        ropeway(f"{experiment} train.steps={STEPS} tracking.run_name=first", **options)
    if (pipeline, row["way"]) != ("train", "resumed"):
        swept = f"-m {command} seed=range(1)"
        ropeway(swept if row["way"] == "swept" else command, **options)

    found = runs(mlflow)
    assert {run.info.status for run in found} == {"FINISHED"}
    used = {run.data.tags.get("device.actual") for run in found}
    assert row["device"] in used or pipeline in ("audit", "export")
    metrics = {name: x for run in found for name, x in run.data.metrics.items()}
    tags = {name: x for run in found for name, x in run.data.tags.items()}
    scores = [
        x for run in found if (x := run.data.metrics.get(f"test/{problem.metric}")) is not None
    ]
    assert all(problem.sign * (score - problem.bar) >= 0 for score in scores), scores
    assert scores or pipeline in ("parity", "benchmark", "audit")
    match pipeline:
        case "evaluate":
            assert scores[1] == pytest.approx(scores[0], abs=0.03)
        case "predict" if is_generating:
            texts = [x.read_text() for x in Path("outputs").rglob("artifacts/generated*")]
            assert any("defghabc" in text for text in texts)
        case "predict":
            assert len(pd.read_csv("answers.csv")) == problem.new_examples
        case "export":
            assert metrics["export/error"] < 1e-4
        case "parity":
            assert tags["parity.verdict"] == "ok"
        case "benchmark":
            errors = [x for name, x in metrics.items() if re.match(r"benchmark/\w+_error", name)]
            assert errors and max(errors) < (1e-4 if row["precision"] == "fp32" else 0.1)
        case "audit":
            assert metrics["audit/train"] > 100 and metrics["audit/unreadable"] == 0
        case "release":
            assert (tags["gate.verdict"], tags["registry.version"]) == ("open", "1")


@pytest.mark.thorough
@pytest.mark.parametrize("row", [*pairwise()], ids=lambda row: "-".join(row.values()))
def test_a_combination_works(row, mlflow):
    check(row, mlflow)


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices",
    [
        "evaluate resnet cpu data fp32 once",
        "train vit cpu single bf16 once",
        "predict regression cpu single fp32 once",
        "train multilabel cpu fsdp fp32 swept",
        "train segmentation cpu single fp32 resumed",
        "export text cpu single fp32 once",
        "predict language cpu single fp32 once",
    ],
)
def test_each_task_learns_in_the_way_that_users_run_it(choices, mlflow):
    check(dict(zip(FACTORS, choices.split(), strict=True)), mlflow, as_user=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair",
    [
        "device=openvino parallel=data",
        "device=openvino train.precision=fp16",
    ],
)
def test_the_others_are_refused_with_the_reason(pair, tmp_path):
    assert re.match(f"Error: {pair.split()[0]} (has one|cannot do)", ropeway(pair, code=2).stderr)
    assert not list(tmp_path.iterdir())
