"""A user's copies of a release's examples and starter project work with today's code."""

import re

import pytest

from tests.stored.released import RELEASES, assert_tested_as

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(
        ("release", "name"),
        [
            (release, name)
            for release in RELEASES
            for name in ("own_project", "denoising", "starter")
            if name in release.expected
        ],
        ids=str,
    ),
]


def test_its_old_run_evaluates_to_its_old_scores(release, name, unpacked):
    old = release.expected[name]
    (run,) = unpacked(release, name).new_runs(f"pipeline=evaluate from_run={old['finished']}")
    assert_tested_as(run.data.metrics, old["result"])


def test_the_commands_of_its_readme_run(release, name, unpacked):
    project = unpacked(release, name)
    old = project.client.get_run(release.expected[name]["finished"])
    commands = re.findall(r"(?m)^ropeway ([^#\n]*)", (project.folder / "README.md").read_text())
    trained = []
    for arguments in commands:
        for run in project.new_runs(arguments):
            assert run.info.status == "FINISHED"
            if "weights.step" in run.data.tags:
                trained.append(run)
            if "experiment=shapes" in arguments:
                assert "good_enough_at" in run.data.tags  # its callback knew the event
                assert run.data.metrics["best/val/confidence"] >= 0.8
            if "pipeline=sizes" in arguments:
                assert run.data.metrics["sizes/test"] == old.data.metrics["test/examples"]
    assert {run.data.tags["data.sha256"] for run in trained} == {old.data.tags["data.sha256"]}
