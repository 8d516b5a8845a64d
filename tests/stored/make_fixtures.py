"""Makes a release's fixtures: `python -m tests.stored.make_fixtures COMMIT`.

It runs that commit's code, and writes three files into `releases/COMMIT/`:

- `projects.tar.xz` has working folders with their data and their stores. `project/` holds finished
  and interrupted runs, a half-done sweep and a registered model. The others are the examples and
  the starter project, with a finished run each.
- `expected.json` has the results that the release gave.
- `public.json` has its public names and its config keys. Only the last release keeps this file.

Commit them, and do not make them again: they stand for what users have on their disks. Only the
user's own code in an archive may be edited, and only as the changelog tells users to.

The commands below are the latest release's. An earlier release's fixtures were made by this script
as it was in the commit that added them, and each run keeps its command in `config/overrides.yaml`.
"""

import argparse
import getpass
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from safetensors.numpy import load_file

from tests.stored import answers, archives
from tests.stored.project_data import write_data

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
    "images": f"{MLP} dataset=image_folder dataset.path=photos dataset.image_size=6 "
    "augment.crop=1 augment.flip=true optimizer.lr=0.01",
    "table": "dataset=table dataset.path=customers.csv dataset.label_column=left "
    "dataset.id_column=customer dataset.one_hot_limit=4 dataset.val_fraction=0.2 "
    "model=mlp model.hidden=[12] schedule=cosine optimizer.lr=0.05",
    "masks": "dataset=image_masks dataset.path=cells dataset.image_size=8 model=unet model.width=2 "
    "model.levels=2 augment.flip=true optimizer.lr=0.05",
    # With a small eps, Adam would make steps of the rounding errors in the smallest gradients.
    "lora": "dataset=text dataset.path=story.txt dataset.context=8 model=gpt "
    "model.pretrained=llama model.lora.rank=2 "
    "optimizer=adamw optimizer.lr=0.006 optimizer.eps=1e-3",
    "own_task": "dataset=sensors task=amount model=normed train.accumulate=2 train.ema=0.8 "
    "optimizer.lr=0.05",
}
NEW_INPUTS = {
    "images": "new_photos",
    "table": "new_customers.csv",
    "masks": "new_cells",
    "own_task": "new_sensors.npy",
}
PROMPT = {"prompt": "the cat sat", "tokens": 12}
# The folders that a release gives its users, each with a command that trains few weights.
PROJECTS = {
    "own_project": "experiment=shapes",
    "denoising": "experiment=denoising model.width=2",
    "starter": "experiment=first model.width=16",
}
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

    def scores(self, run):
        """Returns a training run's metrics, and the hash of its data."""
        names = [name for name in run.data.metrics if not name.startswith("perf/")]
        points = {name: self.client.get_metric_history(run.info.run_id, name) for name in names}
        return {
            "data.sha256": run.data.tags["data.sha256"],
            "history": {k: sorted((p.step, p.value) for p in x) for k, x in points.items()},
        }

    def result(self, run):
        """Returns all that a finished training run has computed."""
        weights = load_file(artifact(run, "weights.safetensors"))
        return self.scores(run) | {
            "weights.step": run.data.tags["weights.step"],
            "weights": {name: rounded(x) for name, x in weights.items()},
        }

    def stage(self, pipeline, run, overrides=""):
        """Runs a pipeline on a run's weights, and returns the new run."""
        self.run(f"pipeline={pipeline} from_run={run.info.run_id} {overrides}")
        return self.runs()[-1]

    def predictions(self, run, file):
        """Returns what `pipeline=predict` and the run's MLflow model make of new examples."""
        predicted = self.stage("predict", run, f"input={file}")
        table = pd.read_csv(artifact(predicted, "predictions.csv"), converters={"class": str})
        if "class" in table:
            classes, probabilities = table["class"].tolist(), table["probability"].tolist()
            return {"input": file, "classes": classes, "probabilities": probabilities}
        model = answers.served(f"runs:/{run.info.run_id}/model", self.client.tracking_uri)
        arrays = model.predict(answers.examples(self.folder / file))
        return {
            "input": file,
            "columns": table.select_dtypes("number").to_dict("list"),
            "masks": answers.masks(artifact(predicted, "predictions")),
            "arrays": {name: rounded(x) for name, x in arrays.items()},
        }

    def generated(self, run):
        """Returns a language model's greedy text, and its export's logits after one window."""
        overrides = shlex.join(f"pipeline.{name}={x}" for name, x in PROMPT.items())
        generated = self.stage("generate", run, f"{overrides} pipeline.temperature=0")
        exported = self.stage("export", run)
        return PROMPT | {
            "text": artifact(generated, "generated.txt").read_text().removeprefix(PROMPT["prompt"]),
            "logits": rounded(answers.last_logits(artifact(exported, "model.onnx"))),
        }


def rounded(array):
    """Returns an array as lists, without the digits that float32 does not have."""
    return (array.astype(float).round(8) if array.dtype.kind == "f" else array).tolist()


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
    else:
        facts["generated"] = project.generated(finished)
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
    *_, exported = (run for run in project.runs() if artifact(run, "model.onnx").exists())
    return {
        "uri": "models:/ropeway@candidate",
        "pipeline": project.named("release").info.run_id,
        "exported": exported.info.run_id,
        "result": project.result(trained),
        "predictions": project.predictions(trained, "new_digits.npy"),
    }


def make_given_project(project):
    """Copies an example, or has the release write its starter project, and trains it."""
    name = project.folder.name
    if name == "starter":
        project.folder.mkdir()
        project.run("init .")
    else:
        shutil.copytree(project.code / "examples" / name, project.folder)
    project.run(PROJECTS[name])
    (run,) = project.runs()
    return {"finished": run.info.run_id, "result": project.scores(run)}


def make_projects(code, folder):
    """Fills `folder` with the working folders, and returns the results to expect of them."""
    project = Project(folder / "project", code)
    unbroken = Project(folder.with_name("unbroken"), code)
    for each in project, unbroken:
        shutil.copytree(HERE / "project", each.folder)
    write_data(project.folder)
    return {
        "experiments": {name: make_experiment(project, name) for name in EXPERIMENTS},
        "sweep": make_sweep(project, unbroken),
        "registered": make_registered_model(project),
        **{name: make_given_project(Project(folder / name, code)) for name in PROJECTS},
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
        code.mkdir()
        subprocess.run(["tar", "-x"], input=git("archive", commit), cwd=code, check=True)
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
