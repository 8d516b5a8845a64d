"""A result is reused only if a clean run would give the same, and a rerun says what changed."""

import json
import random
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.support.driving import TINY, ended, ropeway, runs, start, states, wait_for
from tests.support.own import WaitAt, callback, signal_at

pytestmark = pytest.mark.slow
SMALL = f"{TINY} model=mlp train.steps=20 train.log_every=5"
MODEL = """
import sys
from flax import nnx

class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, rngs):
        self.head = nnx.Linear(64, num_classes, rngs=rngs)

    def __call__(self, x):
        sys.path.insert(0, "lib")
        import helper
        return helper.SCALE * self.head(x.reshape(len(x), -1))
"""
OWN = f"{SMALL} model._target_=mine.Net ~model.hidden ~model.dropout"


def set_scale(scale):
    Path("lib").mkdir(exist_ok=True)
    Path("mine.py").write_text(MODEL)
    Path("lib/helper.py").write_text(f"SCALE = {scale}")


def trials(client):
    return [run.data for run in runs(client) if "weights.sha256" in run.data.tags]


def test_a_table_whose_columns_were_renamed_is_trained_again(mlflow):
    rows = "".join(f"{n % 7},{n % 5},{n % 2}\n" for n in range(80))
    sweep = "-m dataset=table dataset.path=t.csv model=mlp train.steps=2 seed=range(1)"
    Path("t.csv").write_text(f"height,width,label\n{rows}")
    ropeway(sweep)
    Path("t.csv").write_text(f"width,height,label\n{rows}")
    assert "running (data changed)" in ropeway(sweep).stdout
    first, second = trials(mlflow)
    assert first.tags["data.sha256"] == second.tags["data.sha256"]
    refusal = ropeway(f"resume {first.tags['ropeway.id']} train.steps=3", code=2).stderr
    assert "column names differ" in refusal


def test_a_changed_helper_setting_or_lost_artifact_is_named(mlflow):
    sweep = f"-m {OWN} seed=range(1)"
    set_scale(1)
    ropeway(sweep)
    assert "Nothing is new" in ropeway(sweep).stdout
    set_scale(2)
    assert "running (code changed): helper" in ropeway(sweep).stdout
    for file in Path("mlruns").rglob("MLmodel"):
        file.unlink()
    assert "running (its artifacts were deleted): model" in ropeway(sweep).stdout
    output = ropeway(f"{sweep} optimizer.lr=0.5").stdout
    assert "running (settings changed): optimizer.lr was 0.01 and is 0.5" in output
    first, second, again, _ = (run.tags["weights.sha256"] for run in trials(mlflow))
    assert first != second == again


def test_after_an_edit_during_a_sweep_each_trial_records_the_code_that_it_ran(mlflow):
    sweep = f"-m {OWN} seed=0,1 sweep.workers=1 {callback(WaitAt, step=10)}"
    set_scale(1)
    with ended(start(sweep)) as leader:
        wait_for(lambda: Path("waiting").exists() or leader.poll() is not None)
        set_scale(2)
        Path("go").touch()
        assert "The code changed while this ran (helper)" in leader.communicate(timeout=200)[1]
    output = ropeway(sweep).stdout
    assert "seed=0: running (code changed)" in output
    assert "seed=1: finished (done before)" in output
    ropeway(f"{OWN} seed=1")
    _, during, _, clean = trials(mlflow)
    assert during.tags["weights.sha256"] == clean.tags["weights.sha256"]


def test_a_run_that_was_resumed_with_other_code_stands_for_neither(mlflow):
    sweep = f"-m {OWN} seed=range(1) {signal_at(10, signal.SIGTERM)}"
    set_scale(1)
    ropeway(sweep, code=1)
    set_scale(2)
    assert "(lib/helper.py), and it trains differently" in ropeway("resume latest", code=2).stderr
    resumed = ropeway("resume latest tracking.trust=edits")
    assert "code changed since this run began: helper" in resumed.stderr
    assert "its run was resumed with other code" in ropeway(f"{sweep} pipeline.dry_run=true").stdout
    set_scale(1)
    assert "would run" in ropeway(f"{sweep} pipeline.dry_run=true").stdout


READING = """
import os, pathlib, ropeway
from flax import nnx

# Read once in each worker, so that its second trial reads nothing.
SCALE = float(pathlib.Path("scale.txt").read_text()) * float(os.environ["SCALE"])
SCALE *= float(ropeway.load("teacher").model.head.kernel[0, 0])

class Net(nnx.Module):
    def __init__(self, input_shape, num_classes, rngs):
        self.head = nnx.Linear(64, num_classes, rngs=rngs)

    def __call__(self, x):
        return SCALE * self.head(x.reshape(len(x), -1))
"""


def test_a_changed_file_variable_or_loaded_run_is_named_and_a_new_shell_reuses(mlflow, monkeypatch):
    def reasons(**variables):
        output = ropeway(f"{sweep} pipeline.dry_run=true", env=variables).stdout
        return re.findall(r"(?m)^seed=\d .*  (\S.*?) *$", output)

    set_scale(1)
    ropeway(f"{OWN} tracking.run_name=teacher")
    Path("reading.py").write_text(READING)
    Path("scale.txt").write_text("1")
    monkeypatch.setenv("SCALE", "1")
    ropeway(sweep := f"-m {OWN.replace('mine', 'reading')} seed=0,1 sweep.workers=1")
    assert reasons(SHLVL="7", SLURM_RESTART_COUNT="1", UNRELATED="a") == ["done before"] * 2
    Path("scale.txt").write_text("2")
    ropeway("resume teacher train.steps=21")
    changed = 'what its code reads changed: $SCALE, ropeway.load("teacher"), scale.txt'
    assert reasons(SCALE="2") == [changed] * 2


STAGE = """
import hashlib, importlib, sys
from pathlib import Path

class Stage:
    outputs, plan = {"value": "value.txt"}, {}

    def __init__(self, label: str, knob: int, helper: str, a=None, b=None):
        self.label, self.helper, self.parts = label, helper, [label, knob]
        self.parts += [Path(path).read_text() for path in (a, b) if path]

    def run(self, run):
        sys.path.insert(0, "lib")
        parts = [*self.parts, VERSION, importlib.import_module(self.helper).VERSION]
        run.text("value.txt", hashlib.sha256(repr(parts).encode()).hexdigest())
        return {}

class Reading(Stage):
    def __init__(self, label: str, knob: int, helper: str, dataset, task, a=None, b=None):
        from ropeway import load_dataset
        super().__init__(label, knob, helper, a, b)
        source = load_dataset(dataset).source
        self.parts += [source.columns, float(source.train.inputs.sum())]
"""


class Project:
    """A random pipeline whose stages hash all that they depend on."""

    def __init__(self, chance):
        self.chance, self.edits, self.stages = chance, 0, {}
        Path("conf/pipeline").mkdir(parents=True)
        Path("lib").mkdir()
        for number in range(5):
            name = f"s{number}"
            sources = chance.sample(sorted(self.stages), min(number, chance.randint(0, 2)))
            kind = "Reading" if number == 1 or chance.random() < 0.2 else "Stage"
            self.stages[name] = {
                "_target_": f"{name}.{kind}",
                "label": name,
                "knob": 0,
                "helper": f"helper{chance.randrange(3)}",
                "inputs": {key: f"{x}.value" for key, x in zip("ab", sources, strict=False)},
                "after": chance.sample(sorted(self.stages), min(number, chance.randint(0, 1))),
            }
            Path(f"{name}.py").write_text(f"{STAGE}\nVERSION = 0")
        for number in range(3):
            Path(f"lib/helper{number}.py").write_text("VERSION = 0")
        self.columns, self.table = ["x", "y"], np.c_[np.arange(80).reshape(40, 2), [0, 1] * 20]

    def edit(self, kind):
        """Makes one edit, and returns the stages that it touches directly."""
        self.edits += 1
        name, stage = self.chance.choice(sorted(self.stages.items()))
        if kind == "setting":
            stage["knob"] = self.edits
        elif kind == "module":
            Path(f"{name}.py").write_text(f"{STAGE}\nVERSION = {self.edits}")
        elif kind == "helper":
            Path(f"lib/{stage['helper']}.py").write_text(f"VERSION = {self.edits}")
            return {key for key, x in self.stages.items() if x["helper"] == stage["helper"]}
        elif kind == "artifact":
            shutil.rmtree(self.stored(name))
        elif kind in ("values", "header"):
            self.table[0, 0] += kind == "values"
            self.columns[0] += "x" * (kind == "header")
            return {key for key, x in self.stages.items() if x["_target_"].endswith("Reading")}
        return set() if kind == "nothing" else {name}

    def with_dependants(self, touched):
        for name, stage in self.stages.items():
            if {x.split(".")[0] for x in stage["inputs"].values()} & touched:
                touched = touched | {name}
        return touched

    def run(self, store=""):
        """Returns each stage's value, and the stages that ran."""
        Path("conf/pipeline/mine.yaml").write_text(yaml.safe_dump({"stages": self.stages}))
        np.savetxt(
            "t.csv", self.table, "%d", ",", header=",".join([*self.columns, "label"]), comments=""
        )
        output = ropeway(
            f"pipeline=mine dataset=table dataset.path=t.csv device=cpu {store}"
        ).stdout
        folder = Path(re.search(r"Files +(.*)", output)[1])
        self.lineage = json.loads((folder / "artifacts/pipeline/lineage.json").read_text())
        values = {name: (self.stored(name) / "value.txt").read_text() for name in self.stages}
        return values, {name for name, state in states(output).items() if state == "ran"}

    def stored(self, name):
        (folder,) = Path("mlruns").glob(f"*/{self.lineage['stages'][name]['run']}/artifacts")
        return folder


KINDS = ["setting", "module", "helper", "values", "header", "artifact", "nothing"]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(2, 8))]
)
def test_running_with_reuse_equals_running_clean_and_nothing_unchanged_runs(seed, mlflow):
    chance = random.Random(seed)
    project = Project(chance)
    project.run()
    kinds = KINDS[seed % 2 :: 2]  # so that two seeds cover them all
    for number, kind in enumerate(chance.sample(kinds, len(kinds))):
        touched = project.edit(kind) | project.edit(
            chance.choice(["nothing", kind.replace("artifact", "setting")])
        )
        clean, everything = project.run(f"tracking.experiment=clean{number}")
        values, ran = project.run()
        assert everything == set(project.stages)
        assert (kind, values, ran) == (kind, clean, project.with_dependants(touched))


def test_the_starter_projects_sweep_is_reused_and_does_not_wait_for_joblibs_pool(mlflow):
    ropeway("init .")
    pool = "import joblib\njoblib.Parallel(2)(joblib.delayed(abs)(n) for n in range(2))\n"
    Path("my_data.py").write_text(Path("my_data.py").read_text() + pool)
    # Such a pool idles for five minutes, which the two commands would sit out three times.
    for expected in "running (new)", "Nothing is new":
        with start("-m experiment=first train.epochs=1 seed=range(1)") as process:
            try:
                out, err = process.communicate(timeout=240)
            finally:
                process.kill()
        assert expected in out and "Traceback" not in err, out + err
