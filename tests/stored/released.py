"""A release's fixtures as the tests see them, and comparing results with those that it gave."""

import json
import subprocess
import sys
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
from mlflow.exceptions import MlflowException
from safetensors.numpy import load_file

from ropeway.pipelines.tracking.client import connect
from tests.stored import answers, archives
from tests.support.driving import ROOT, history, ropeway, runs

ROUNDING = {"rtol": 1e-4, "atol": 2e-5}  # another CPU, or another order of the same sums


@dataclass(frozen=True)
class Release:
    """The folder that `make_fixtures.py` wrote for one commit."""

    folder: Path

    def __str__(self):
        return self.folder.name

    @cached_property
    def expected(self):
        return json.loads((self.folder / "expected.json").read_text())

    @cached_property
    def public(self):
        return json.loads((self.folder / "public.json").read_text())

    def unpack(self, into, name="project"):
        """Returns a fresh copy of one of its working folders."""
        archives.unpack(self.folder / "projects.tar.xz", into, ROOT)
        uri = f"sqlite:///{into / name / archives.STORE}"
        try:
            return Project(into / name, connect(uri))
        except MlflowException as error:
            if "out-of-date database schema" not in str(error):
                raise
        # What a newer MLflow asks of a user with an older store.
        command = [sys.executable, "-m", "mlflow", "db", "upgrade", uri]
        upgrade = subprocess.run(command, capture_output=True, text=True)
        if "Can't locate revision" in upgrade.stderr:
            pytest.skip("this MLflow cannot open the release's store, which a later one made")
        assert upgrade.returncode == 0, upgrade.stderr
        return Project(into / name, connect(uri))


RELEASES = [Release(x) for x in sorted((Path(__file__).parent / "releases").glob("*/"))]
FIRST, SECOND = (next(x for x in RELEASES if str(x) == name) for name in ("5717f6d", "f29d50a"))


def for_experiments(having="result", releases=RELEASES):
    """Runs a test for each `release` and `name` whose experiment has this in `expected.json`."""
    cases = [
        (release, name)
        for release in releases
        for name, experiment in release.expected["experiments"].items()
        if having in experiment
    ]
    return pytest.mark.parametrize(("release", "name"), cases, ids=str)


@dataclass(frozen=True)
class Project:
    """A working folder that a release has left, with a client of its store."""

    folder: Path
    client: object

    def ropeway(self, arguments, **options):
        """Runs a command of today's code here."""
        return ropeway(arguments, cwd=self.folder, **options)

    def new_runs(self, arguments):
        """Runs a command, and returns the runs that it has added, oldest first."""
        before = {run.info.run_id for run in runs(self.client)}
        self.ropeway(arguments)
        return [run for run in runs(self.client) if run.info.run_id not in before]

    def artifact(self, run_id, name):
        """Returns the file of a run's artifact."""
        return Path(self.client.get_run(run_id).info.artifact_uri.removeprefix("file://"), name)

    def assert_ended_as(self, run_id, expected):
        """Holds a training run to the data, the metrics and the weights of the release's."""
        run = self.client.get_run(run_id)
        assert run.info.status == "FINISHED"
        assert run.data.tags["data.sha256"] == expected["data.sha256"]
        assert run.data.tags["weights.step"] == expected["weights.step"]
        for name, points in expected["history"].items():
            found = history(self.client, run, name)
            assert [step for step, _ in found] == [step for step, _ in points], name
            np.testing.assert_allclose(found, points, **ROUNDING, err_msg=name)
        weights = load_file(self.artifact(run_id, "weights.safetensors"))
        assert weights.keys() == expected["weights"].keys()
        for name, values in expected["weights"].items():
            np.testing.assert_allclose(weights[name], values, **ROUNDING, err_msg=name)

    def assert_serves(self, uri, old):
        """Holds an MLflow model to the predictions or the text of a release's experiment."""
        model = answers.served(uri, self.client.tracking_uri)
        if text := old.get("generated"):
            greedy = {"tokens": text["tokens"], "temperature": 0.0}
            assert list(model.predict([text["prompt"]], params=greedy)) == [text["text"]]
            return
        expected = old["predictions"]
        with warnings.catch_warnings(action="ignore"):  # of a word that training never saw
            answer = model.predict(answers.examples(self.folder / expected["input"]))
        if "classes" in expected:
            assert_classified_as(answer.to_numpy(), answer.columns, expected)
        else:
            assert_arrays_are(answer, expected["arrays"])


def assert_classified_as(probabilities, class_names, expected):
    """Holds each example's likeliest class, and its probability, to the release's."""
    assert [class_names[index] for index in probabilities.argmax(axis=1)] == expected["classes"]
    np.testing.assert_allclose(probabilities.max(axis=1), expected["probabilities"], **ROUNDING)


def assert_arrays_are(found, expected):
    """Holds arrays or columns, by their names, to those that the release gave."""
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, **ROUNDING, err_msg=name)


def assert_tested_as(metrics, expected):
    """Holds a run's metrics to each test score that the release's run has."""
    scores = {k: x[-1][1] for k, x in expected["history"].items() if k.startswith("test/")}
    assert "test/loss" in scores
    found = {name: metrics.get(name) for name in scores}
    assert found == pytest.approx(scores, rel=ROUNDING["rtol"], abs=ROUNDING["atol"])
