"""The manual's commands work and print what it shows, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ropeway.conf.overrides import first_point, with_text_quoted
from tests.stored import answers
from tests.support import texts
from tests.support.driving import ROOT, blocks, commands, composer, runs
from tests.support.manual import first_stale_line, follow, readers_home, steps, write_files_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = [ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *ROOT.glob("examples/*/README.md")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# Other tests follow these pages' `sh` blocks, and look at the runs too: see test_customers.py.
FOLLOWED_ELSEWHERE = {"tables.md", "own-task.md", "own-code.md", "pytorch.md"}


def pages_with(language, *marks, except_for=()):
    pages = [x for x in PAGES if steps(x, language) and x.name not in except_for]
    return [pytest.param(x, language, marks=marks, id=f"{x.name}-{language}") for x in pages]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "language"),
    [*pages_with("sh", except_for=FOLLOWED_ELSEWHERE), *pages_with("shell", pytest.mark.thorough)],
)
def test_commands_print_what_the_page_shows(page, language, mlflow):
    follow(page, language, env=readers_home())


PRINTED = """
Run        mlp-3f2a (0c1d2e3f)
Model      mlp: 9,610 parameters
Device     cpu: Intel Xeon, 2 replicas

optimizer.lr=0.03  loss 3.1e-04, accuracy 0.9123. The file is /tmp/a/model.onnx
"""


@pytest.mark.parametrize(
    "shown",
    [
        "Run mlp-8af7 (99c7f6d3)\nModel mlp: 9,610 parameters",
        "Run ...\n...\nDevice cpu: AMD EPYC with oneDNN 3.2, 2 replicas",
        "optimizer.lr=0.03 loss 0.1470, accuracy 0.9666. The file is ...",
    ],
)
def test_shown_output_may_differ_in_what_is_measured(shown):
    assert first_stale_line(shown, PRINTED) is None


@pytest.mark.parametrize(
    "shown",
    [
        "Model mlp: 9,611 parameters",
        "Model mlp: 9,610 weights",
        "Model mlp: 9,610",
        "Device cpu: AMD EPYC, 4 replicas",
        "optimizer.lr=0.01 ...",
        "Run ...\nDevice ...",
        "Device ...\n...\nModel ...",
    ],
)
def test_shown_output_is_stale_with_another_word_count_setting_or_order(shown):
    assert first_stale_line(shown, PRINTED) == shown.splitlines()[-1]


@pytest.mark.parametrize(
    "page", [x for x in PAGES if x.name != "architecture.md"], ids=lambda page: page.name
)
def test_all_shown_output_follows_commands_that_are_run(page):
    assert blocks(page, "text") == [x.shown for x in steps(page, "sh|shell") if x.shown]


def test_each_job_of_the_readme_is_run_by_its_page():
    run = [x for page in PAGES for step in steps(page, "sh|shell") for x in step.commands]
    jobs = steps(ROOT / "README.md", "bash")[0].commands
    assert len(jobs) == 5
    assert [job for job in jobs if not any(x.startswith(job) for x in run)] == []


@pytest.mark.slow
def test_the_denoising_example_trains_resumes_sweeps_and_passes_parity(mlflow):
    assert [output.stderr for output in follow(ROOT / "docs/own-task.md")] == [""] * 4
    first, *_, parity = runs(mlflow)
    assert first.data.metrics["test/loss"] < 0.2  # copying the input gives 0.25
    assert "resume.1.overrides" in first.data.tags
    assert (parity.data.tags["parity.verdict"], parity.data.tags["parallel.replicas"]) == (
        "ok",
        "2",
    )


@pytest.mark.slow
def test_the_model_the_task_the_family_and_the_field_of_contributing_train_in_a_checkout(mlflow):
    for folder in "conf", "devices", "models", "pipelines", "ropeway":
        shutil.copytree(ROOT / folder, folder, symlinks=True)
    shutil.copy(ROOT / "run.py", ".")
    write_files_of(page := ROOT / "CONTRIBUTING.md")
    table = Path("models/families/__init__.py")
    entry = "from ropeway.models.families.seed_oss import SeedOss\nFAMILIES = (SeedOss(),"
    table.write_text(table.read_text().replace("FAMILIES = (", entry))
    Path("story.txt").write_text(texts.prose(600))
    gpt = f"{texts.SMALL_GPT} model.family=seed_oss dataset=text dataset.path=story.txt debug=quick"
    subprocess.run([sys.executable, "run.py", *gpt.split(), "dataset.context=8"], check=True)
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
def test_the_manuals_model_and_dataset_of_items_train(mlflow):
    for number in range(200):
        (folder := Path("recordings", ["quiet", "loud"][number % 2])).mkdir(0o777, True, True)
        np.save(folder / f"{number}.npy", np.sin(np.arange(9) + number) + 3 * (number % 2))
    Path("recordings/VERSION").write_text("1")
    follow(ROOT / "docs/own-code.md")
    assert runs(mlflow)[0].data.metrics["test/accuracy"] == 1


@pytest.mark.slow
def test_the_manuals_lightning_project_trains(mlflow):
    assert [output.stderr for output in follow(ROOT / "docs/pytorch.md")] == [""]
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


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def exists(name, anchor):
        if not (file := page.parent / name if name else page).exists():
            return False
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text()) if anchor else []
        return not anchor or anchor in [
            re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings
        ]

    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    assert [link for link in links if not exists(*link)] == []


@pytest.mark.parametrize("name", ["reference", "api"])
def test_the_generated_pages_are_up_to_date(name):
    lines = runpy.run_path(str(ROOT / f"docs/make_{name}.py"))["lines"]
    assert "\n".join(lines()).strip() == (ROOT / f"docs/{name}.md").read_text().strip()
