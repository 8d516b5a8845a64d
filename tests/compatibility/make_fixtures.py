"""Makes a release's fixtures: `python tests/compatibility/make_fixtures.py COMMIT`.

It runs that commit's code, and writes three files into `releases/COMMIT/`:

- `projects.tar.xz` has two working folders with their stores. `project/` holds finished and
  interrupted runs, a half-done sweep and a registered model. `own_project/` is the example.
- `expected.json` has the results that the release gave.
- `public.json` has its public names and its config keys.

Commit them, and do not make them again: they stand for what users have on their disks.
"""

import argparse
import csv
import getpass
import io
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import archives
import numpy as np
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

HERE = Path(__file__).resolve().parent
STOP = 7  # in the middle of an epoch, and two steps after the last logged one
SHORT = (
    f"train.steps=22 train.log_every=5 train.checkpoint_every={STOP} train.checkpoints_kept=2 "
    "train.monitor=loss train.batch_size=16 +callbacks.ctrl_c._target_=mine.CtrlC"
)
MLP = "model=mlp model.hidden=[4]"
TINY = "dataset=synthetic dataset.shape=[4,4,1] dataset.classes=3 dataset.train_size=96 "
TINY += "dataset.test_size=24"
# Each is run to its end as NAME-finished, and up to STOP as NAME-interrupted.
EXPERIMENTS = {
    "digits": f"{MLP} dataset.limit=160 augment.crop=1 optimizer.lr=0.03",
    "sensors": f"{MLP} dataset=sensors",
    # A key's bias has no gradient. With a small eps, Adam would make steps of its rounding errors.
    "attention": f"{TINY} model=attention optimizer=adamw optimizer.lr=0.02 optimizer.eps=1e-3 "
    "optimizer.weight_decay=1",
    "table": "dataset=csv dataset.path=table.csv dataset.label_column=state model=normed "
    "dataset.val_fraction=0.2 train.accumulate=2 train.ema=0.8 schedule=cosine optimizer.lr=0.05",
}
NEW_INPUTS = {"digits": "new_digits.npy", "sensors": "new_sensors.npy", "table": "new_table.csv"}
SWEEP = f"-m {SHORT} {TINY} {MLP} sweep.workers=1 tracking.experiment=sweep "
SWEEP += "seed=0,1 optimizer.lr=0.01,0.03"
RELEASE = "pipeline=release model=mlp model.hidden=[8] train.epochs=3 optimizer.lr=0.03"


@dataclass(frozen=True)
class Project:
    """A working folder in which the release's commands run."""

    folder: Path
    code: Path

    def run(self, arguments, *, runs_to_spare=None):
        """Runs a command. With `runs_to_spare`, the run after that many is interrupted."""
        print("ropeway", arguments, flush=True)
        command = [sys.executable, self.code / "run.py", *shlex.split(arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=self.folder, env=environment(self.code), **options) as p:
            if runs_to_spare is not None:
                request = {"process": p.pid, "step": STOP, "runs_to_spare": runs_to_spare}
                (self.folder / "ctrl_c.json").write_text(json.dumps(request))
            output = p.communicate()[0]
        if p.returncode != (0 if runs_to_spare is None else 128 + signal.SIGINT):
            sys.exit(f"{output}\nThat command ended with {p.returncode}.")

    def runs(self, experiment="ropeway"):
        """Returns an experiment's runs, oldest first."""
        found = self.client.get_experiment_by_name(experiment)
        return self.client.search_runs([found.experiment_id])[::-1]

    def named(self, name):
        """Returns the run with this name."""
        return next(run for run in self.runs() if run.info.run_name == name)

    @property
    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.folder / archives.STORE}")

    def result(self, run):
        """Returns what a finished training run has computed."""
        names = [name for name in run.data.metrics if not name.startswith("perf/")]
        points = {name: self.client.get_metric_history(run.info.run_id, name) for name in names}
        weights = load_file(artifact(run, "weights.safetensors"))
        return {
            "data.sha256": run.data.tags["data.sha256"],
            "weights.step": run.data.tags["weights.step"],
            "history": {k: sorted((p.step, p.value) for p in x) for k, x in points.items()},
            "weights": {name: x.astype(float).round(8).tolist() for name, x in weights.items()},
        }

    def predictions(self, run, file):
        """Runs `pipeline=predict`, and returns the classes with their probabilities."""
        self.run(f"pipeline=predict from_run={run.info.run_id} input={file}")
        rows = list(
            csv.DictReader(io.StringIO(artifact(self.runs()[-1], "predictions.csv").read_text()))
        )
        return {
            "input": file,
            "classes": [row["class"] for row in rows],
            "probabilities": [float(row["probability"]) for row in rows],
        }


def artifact(run, name):
    """Returns the file of a run's artifact."""
    return Path(run.info.artifact_uri.removeprefix("file://"), name)


def environment(code):
    """Returns the variables under which the release runs, with none of the caller's settings."""
    own = ("MLFLOW_", "ROPEWAY_", "SLURM_", "JAX_", "XLA_")
    return {name: x for name, x in os.environ.items() if not name.startswith(own)} | {
        "PYTHONPATH": str(code),
        "ROPEWAY_CACHE": str(code.parent / "cache"),
        "LOGNAME": archives.USER,
        "JAX_PLATFORMS": "cpu",
        "JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX": ".*/",  # StableHLO names its source files
        "GIT_CEILING_DIRECTORIES": str(code.parent),
    }


def write_data(folder):
    """Writes a table with two classes, and new examples to predict."""
    random = np.random.RandomState(0)
    labels = np.arange(100) % 2
    values = random.normal(labels[:, None], 0.5, (100, 3)) * [20, 1, 0.2] + [100, 0, 1]
    rows = [",".join(f"{x:.3f}" for x in row) for row in values]
    labelled = [f"{row},{('sound', 'worn')[x]}" for row, x in zip(rows, labels, strict=True)]
    (folder / "table.csv").write_text("\n".join(["load,drift,play,state", *labelled[:94], ""]))
    (folder / NEW_INPUTS["table"]).write_text("\n".join(["load,drift,play", *rows[94:], ""]))
    np.save(folder / NEW_INPUTS["digits"], load_digits().images[:6, ..., None].astype(np.uint8))
    sensors = random.normal(np.arange(6)[:, None, None] % 3, 1, (6, 5, 3)) * [1000, 1, 0.1]
    sensors = np.float32(sensors + np.array([5000, 0, 0]))
    np.save(folder / NEW_INPUTS["sensors"], sensors.reshape(6, -1))  # three axes would mean images


def make_experiment(project, name):
    """Runs an experiment to its end, and again until it is interrupted."""
    command = f"{SHORT} {EXPERIMENTS[name]} tracking.run_name={name}"
    project.run(f"{command}-finished")
    project.run(f"{command}-interrupted", runs_to_spare=0)
    finished = project.named(f"{name}-finished")
    if int(finished.data.tags["weights.step"]) <= STOP:
        sys.exit(f"{name} keeps weights from before the interruption, so they test no resume.")
    facts = {
        "finished": finished.info.run_id,
        "interrupted": project.named(f"{name}-interrupted").info.run_id,
        "result": project.result(finished),
    }
    if name in NEW_INPUTS:
        facts["predictions"] = project.predictions(finished, NEW_INPUTS[name])
    return facts


def make_sweep(project, unbroken):
    """Leaves two trials finished, one interrupted and one not begun."""

    def by_point(runs):
        return {f"{x.data.params['seed']} {x.data.params['optimizer.lr']}": x for x in runs}

    unbroken.run(SWEEP)
    project.run(SWEEP, runs_to_spare=2)
    project.run("sync")
    (parent, *trials), (_, *whole) = project.runs("sweep"), unbroken.runs("sweep")
    if (states := [x.info.status for x in trials]) != ["FINISHED", "FINISHED", "KILLED"]:
        sys.exit(f"The sweep's trials ended as {states}.")
    return {
        "command": SWEEP,
        "parent": parent.info.run_id,
        "finished": {point: run.info.run_id for point, run in by_point(trials[:2]).items()},
        "interrupted": {point: run.info.run_id for point, run in by_point(trials[2:]).items()},
        "results": {point: unbroken.result(run) for point, run in by_point(whole).items()},
    }


def make_registered_model(project):
    """Takes a model through `pipeline=release`."""
    project.run(f"{RELEASE} tracking.run_name=release")
    trained = project.client.get_run(
        project.client.get_model_version_by_alias("ropeway", "candidate").run_id
    )
    exported = next(run for run in project.runs() if artifact(run, "model.onnx").exists())
    return {
        "uri": "models:/ropeway@candidate",
        "pipeline": project.named("release").info.run_id,
        "exported": exported.info.run_id,
        "result": project.result(trained),
        "predictions": project.predictions(trained, NEW_INPUTS["digits"]),
    }


def make_projects(code, folder):
    """Fills `folder` with both working folders, and returns the results to expect of them."""
    project, own = Project(folder / "project", code), Project(folder / "own_project", code)
    unbroken = Project(folder.with_name("unbroken"), code)
    for each in project, unbroken:
        shutil.copytree(HERE / "project", each.folder)
    shutil.copytree(code / "examples/own_project", own.folder)
    write_data(project.folder)
    own.run("experiment=shapes")
    (shapes,) = own.runs()
    return {
        "sweep": make_sweep(project, unbroken),
        "experiments": {name: make_experiment(project, name) for name in EXPERIMENTS},
        "registered": make_registered_model(project),
        "own_project": {"finished": shapes.info.run_id, "result": own.result(shapes)},
    }


def require_anonymous(release):
    """Ends the script if a fixture names this machine, its user or a path."""
    names = "|".join(map(re.escape, (socket.gethostname(), getpass.getuser())))
    quoted = re.compile(rf"""['"]({names})\\?['"]""".encode())
    for name, content in archives.contents(release):
        found = archives.traces(content) + ([] if b"\0" in content else quoted.findall(content))
        if found:
            sys.exit(f"{name} holds {found[0]}. Teach archives.pack to replace it.")


def git(*arguments):
    """Returns what git prints, in this checkout."""
    return subprocess.check_output(["git", *arguments], cwd=HERE.parent.parent)


def main():
    """Exports the commit, runs it, and writes its fixtures."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commit")
    parser.add_argument("--names-only", action="store_true", help="write only public.json")
    arguments = parser.parse_args()
    commit = git("rev-parse", "--short=7", f"{arguments.commit}^{{commit}}").decode().strip()
    release = HERE / "releases" / commit
    release.mkdir(parents=True, exist_ok=True)
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_LOGGING_LEVEL="ERROR")
    with tempfile.TemporaryDirectory() as name:
        code, projects = Path(name).resolve() / "code", Path(name).resolve() / "projects"
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as tar:
            tar.extractall(code, filter="data")
        if not arguments.names_only:
            expected = make_projects(code, projects)
            archives.pack(projects, release / "projects.tar.xz", code)
            (release / "expected.json").write_text(json.dumps(expected) + "\n")
        recorder = [sys.executable, HERE / "public_names.py"]
        public = subprocess.check_output(recorder, cwd=name, env=environment(code))
        (release / "public.json").write_bytes(public)
    require_anonymous(release)
    size = sum(file.stat().st_size for file in release.iterdir())
    print(f"Wrote {size // 1000} kB into {release}.")


if __name__ == "__main__":
    main()
