"""A sweep that a release left half done can be completed, and its runs stay of use."""

import hashlib
import json
import re

import pytest

from tests.stored.released import FIRST, ROUNDING
from tests.support.driving import ROOT, runs

pytestmark = pytest.mark.slow


def point_of(run):
    return f"{run.data.params['seed']} {run.data.params['optimizer.lr']}"


def recorded_code(project, run_id):
    return json.loads(project.artifact(run_id, "environment/code.json").read_text())


def has_been_edited(code):
    """Returns whether any of Ropeway's modules is no longer what a run recorded."""
    for module, sha256 in code.items():
        stem, suffix = re.fullmatch(r"(.*?)(\.h|\.cc)?", module).groups(".py")
        file = ROOT / f"{stem.replace('.', '/')}{suffix}"
        if module.startswith("ropeway.") and not (
            file.exists() and hashlib.sha256(file.read_bytes()).hexdigest() == sha256
        ):
            return True
    return False


def test_the_same_command_completes_it_and_keeps_no_trial_of_other_code(release, tmp_path):
    project, sweep = release.unpack(tmp_path), release.expected["sweep"]
    old = sweep["finished"] | sweep["interrupted"]
    old_code = recorded_code(project, next(iter(old.values())))

    output = project.ropeway(sweep["command"]).stdout

    trials = [x for x in runs(project.client, "sweep") if "mlflow.parentRunId" in x.data.tags]
    newest = {point_of(run): run.info.run_id for run in trials}
    assert newest.keys() == sweep["results"].keys()
    for point, expected in sweep["results"].items():
        project.assert_ended_as(newest[point], expected)
    # A new module or another version of JAX changes the code too, without an edit to an old one.
    if has_been_edited(old_code) or recorded_code(project, trials[-1].info.run_id) != old_code:
        assert {*newest.values()}.isdisjoint(old.values())
        # The first release did not record which node a run was, so there is none to compare with.
        reason = "new" if release == FIRST else r".*\bcode\b.*changed"
        assert len(re.findall(rf"running \({reason}", output)) >= len(old), output
    else:
        assert sweep["interrupted"].items() <= newest.items()
        # The archive leaves out their pictures, and nothing else stands against reusing them.
        assert output.count("(its artifacts were deleted") == len(sweep["finished"])
        assert output.count("(resumed after an interruption)") == len(sweep["interrupted"])


def test_its_runs_are_listed(release, project):
    sweep = release.expected["sweep"]
    output = project.ropeway("runs tracking.experiment=sweep").stdout
    for run_id in sweep["parent"], *sweep["finished"].values(), *sweep["interrupted"].values():
        assert run_id[:8] in output


def test_its_finished_trials_compare_by_their_old_scores(release, tmp_path):
    project, sweep = release.unpack(tmp_path), release.expected["sweep"]
    project.ropeway(f"compare {sweep['parent']} --output report")
    report = json.loads((project.folder / "report/comparison.json").read_text())
    means = {str(row["settings"]["optimizer.lr"]): row["mean"] for row in report["rows"]}
    expected = {
        point.split()[1]: sweep["results"][point]["history"]["best/val/loss"][-1][1]
        for point in sweep["finished"]
    }
    assert means == pytest.approx(expected, rel=ROUNDING["rtol"])


def test_its_interrupted_trial_resumes_by_id(release, project):
    sweep = release.expected["sweep"]
    for point, run_id in sweep["interrupted"].items():
        assert "after step 7" in project.ropeway(f"resume {run_id}").stdout
        project.assert_ended_as(run_id, sweep["results"][point])
