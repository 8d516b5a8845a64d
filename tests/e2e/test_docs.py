"""The manual's commands work, and its links lead somewhere."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import platformdirs
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_iris

from ropeway.conf.overrides import first_point, with_text_quoted
from tests.stored import answers
from tests.support import own_tasks, tables, texts, tickets
from tests.support.driving import (
    ROOT,
    blocks,
    commands,
    composer,
    needs_hub,
    needs_mindspore,
    ropeway,
    runs,
    serving,
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def pages_with(language, run, *marks):
    others = [page for page in PAGES if page.name != "tables.md"]  # see test_customers.py
    pages = [page for page in others if commands(page, language)]
    return [pytest.param(page, run, marks=marks, id=f"{page.name}-{language}") for page in pages]


@pytest.fixture
def home(tmp_path):
    """The environment of a reader who has the files that the manual names."""
    digits = load_digits()
    for index in np.flatnonzero(digits.target < 3)[:130]:
        folder = Path("new_photos" if index < 10 else f"photos/{digits.target[index]}")
        folder.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray((digits.images[index] * 15).astype(np.uint8))
        picture.resize((32, 32)).save(folder / f"{index}.png")
    header = ",".join(["label", *(f"pixel{n}" for n in range(64))])
    rows = np.c_[digits.target, digits.data]
    np.savetxt("train.csv", rows, "%d", ",", header=header, comments="")
    iris = load_iris(as_frame=True)
    iris.data.assign(species=iris.target_names[iris.target]).to_csv("flowers.csv", index=False)
    flats, songs = own_tasks.two_amounts(), own_tasks.three_labels()
    for name, source, labels in ("flats", flats, "rent,fees"), ("songs", songs, "calm,sad,loud"):
        rows = np.c_[source.train.inputs, source.train.labels]
        np.savetxt(f"{name}.csv", rows, "%g", ",", header=f"a,b,c,d,e,{labels}", comments="")
    tables.write_customers()
    tickets.write_tickets()
    Path("story.txt").write_text(texts.prose(6000))
    sums = [{"instruction": f"What is {n} + 1?", "output": f"{n + 1}"} for n in range(40)]
    Path("instructions.json").write_text(json.dumps(sums))
    texts.write_lines("pairs.jsonl", [x | {"chosen": x["output"], "rejected": "No"} for x in sums])
    cells = own_tasks.masks().train
    for folder, arrays in ("images", cells.inputs[..., 0]), ("masks", cells.labels):
        Path("cells", folder).mkdir(parents=True)
        for number, array in enumerate(arrays[:20]):
            Image.fromarray(array).save(f"cells/{folder}/{number}.png")
    return {"HOME": str(tmp_path), "XDG_CACHE_HOME": platformdirs.user_cache_dir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "languages"),
    [*pages_with("sh", "sh"), *pages_with("shell", "sh|shell", pytest.mark.thorough)],
)
def test_commands_run(page, languages, home, mlflow):
    for arguments in commands(page, languages):
        if re.search("ascend|mindspore", arguments):
            needs_mindspore()
        if re.search(
            "experiment=(transfer|lora|dpo)|HuggingFaceTB|MiniLM|facebook/|=topic$", arguments
        ):
            needs_hub()
        if (
            re.search("experiment=(shakespeare|lora|dpo)", arguments)
            and "train.steps" not in arguments
        ):
            # Whole, they come near a command's time limit.
            arguments += " train.steps=20 schedule.warmup_steps=2"
        if arguments.split() == ["ui"]:
            with serving():
                continue
        output = ropeway(arguments, env=home)
        assert output.stdout
        assert all(line.startswith("Warning: ") for line in output.stderr.splitlines())


@pytest.mark.slow
def test_the_denoising_example_trains_resumes_sweeps_and_passes_parity(mlflow):
    shutil.copytree(ROOT / "examples/denoising", ".", dirs_exist_ok=True)
    lines = re.findall(r"(?m)^ropeway (.*)", Path("README.md").read_text())
    outputs = [ropeway(line) for line in lines]
    assert [output.stderr for output in outputs] == [""] * 4
    first, *_, parity = runs(mlflow)
    assert first.data.metrics["test/loss"] < 0.2  # copying the input gives 0.25
    assert "resume.1.overrides" in first.data.tags
    assert (parity.data.tags["parity.verdict"], parity.data.tags["parallel.replicas"]) == (
        "ok",
        "2",
    )


def write_files_of(page):
    """Writes each block that starts with a file's name."""
    for block in blocks(page, "python|yaml"):
        if name := re.match(r"# (\S+\.(?:py|yaml))\n", block):
            Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(name[1]).write_text(block[name.end() :])


@pytest.mark.slow
def test_the_model_the_task_and_the_field_of_contributing_train_in_a_checkout(mlflow):
    for folder in "conf", "devices", "models", "pipelines", "ropeway":
        shutil.copytree(ROOT / folder, folder, symlinks=True)
    shutil.copy(ROOT / "run.py", ".")
    write_files_of(page := ROOT / "CONTRIBUTING.md")
    (arguments,) = commands(page, "sh")
    shown = subprocess.check_output([sys.executable, "run.py", *arguments.split()], text=True)
    assert re.search(r"(?s)Task +quantile.*Model +linear: 11 parameters.*Test +loss", shown)
    degrees = np.arange(400) * 37 % 360
    table = pd.DataFrame({"wind": degrees, "label": np.cos(np.radians(degrees)) > 0})
    table.to_csv("t.csv", index=False)
    angles = "dataset=table dataset.path=t.csv +dataset.angle_columns=wind model=linear"
    subprocess.run([sys.executable, "run.py", *angles.split(), "tracking.run_name=a"], check=True)
    served = answers.served(f"runs:/{runs(mlflow)[-1].info.run_id}/model", mlflow.tracking_uri)
    north = served.predict(pd.DataFrame({"wind": [1, 180, 359, 720]}))["True"]
    assert [*(north > 0.5)] == [True, False, True, True]


@pytest.mark.slow
def test_the_manuals_dataset_of_items_trains(mlflow):
    write_files_of(page := ROOT / "docs/own-data.md")
    for number in range(200):
        (folder := Path("recordings", ["quiet", "loud"][number % 2])).mkdir(0o777, True, True)
        np.save(folder / f"{number}.npy", np.sin(np.arange(9) + number) + 3 * (number % 2))
    Path("recordings/VERSION").write_text("1")
    (command,) = (x for x in commands(page, "bash") if "Recordings" in x)
    ropeway(command.replace("~/", ""))
    assert runs(mlflow)[0].data.metrics["test/accuracy"] == 1


@pytest.mark.slow
def test_the_project_of_the_lightning_page_trains(mlflow):
    page = ROOT / "docs/lightning.md"
    write_files_of(page)
    (lines,) = blocks(page, "sh")
    assert [ropeway(x).stderr for x in re.findall(r"(?m)^ropeway ([^#\n]*)", lines)] == [""] * 3
    (run,) = runs(mlflow)
    assert run.data.metrics["val/error"] < 0.1
    # The same two files are a whole project for Lightning.
    fit = "L.Trainer(fast_dev_run=True).fit(net.Net(16), digits.DigitsModule(1440))"
    subprocess.run([sys.executable, "-c", f"import lightning as L, digits, net; {fit}"], check=True)
    assert "test/loss" not in run.data.metrics


@each_page
def test_the_other_commands_compose(page):
    for arguments in commands(page, "bash|shell"):
        words = shlex.split(arguments)
        if "=" in words[0] or words[0] == "-m":
            overrides = [with_text_quoted(w, sweeping=False) for w in words if "=" in w]
            assert composer().job(first_point(overrides))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def exists(name, anchor):
        if not (file := page.parent / name if name else page).exists():
            return False
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text()) if anchor else []
        return not anchor or anchor in [
            re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings
        ]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not exists(*link)] == []


@pytest.mark.parametrize("name", ["reference", "api"])
def test_the_generated_pages_are_up_to_date(name):
    lines = runpy.run_path(str(ROOT / f"docs/make_{name}.py"))["lines"]
    assert "\n".join(lines()).strip() == (ROOT / f"docs/{name}.md").read_text().strip()
