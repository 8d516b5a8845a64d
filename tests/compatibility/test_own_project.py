"""A user's copy of a release's `examples/own_project` works with today's code."""

import re

import pytest

from tests.compatibility.released import assert_tested_as

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def project(release, tmp_path_factory):
    """The example as it was then, with one run in its store."""
    return release.unpack(tmp_path_factory.mktemp("released"), "own_project")


def test_the_commands_of_its_readme_run(release, project):
    old = project.client.get_run(release.expected["own_project"]["finished"])
    commands = re.findall(r"(?m)^ropeway (.*)", (project.folder / "README.md").read_text())
    assert commands
    for arguments in commands:
        (run,) = project.new_runs(arguments)
        assert run.info.status == "FINISHED"
        if "experiment=shapes" in arguments:
            assert run.data.tags["data.sha256"] == old.data.tags["data.sha256"]
            assert "good_enough_at" in run.data.tags  # its callback knew the event
            assert run.data.metrics["best/val/confidence"] >= 0.8
        if "pipeline=sizes" in arguments:
            assert run.data.metrics["sizes/test"] == old.data.metrics["test/examples"]


def test_its_old_run_evaluates_with_its_own_loss_and_metric(release, project):
    old = release.expected["own_project"]
    (run,) = project.new_runs(f"pipeline=evaluate from_run={old['finished']}")
    assert "test/confidence" in run.data.metrics
    assert_tested_as(run.data.metrics, old["result"])
