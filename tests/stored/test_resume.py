"""A release's runs resume and reproduce as the experiments that they were."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.stored.released import FIRST, RELEASES, SECOND, for_experiments
from tests.support.driving import needs_mindspore, runs, start

pytestmark = pytest.mark.slow
first_release = pytest.mark.parametrize("release", [FIRST], ids=str)
EDITED = "tracking.trust=edits"  # the imports in its models' file have had their upgrade step


@for_experiments(releases=[x for x in RELEASES if x != FIRST])
def test_an_interrupted_run_ends_and_serves_as_the_unbroken_one_did(release, project, name):
    old = release.expected["experiments"][name]
    output = project.ropeway(f"resume {old['interrupted']}")
    assert "after step 7" in output.stdout  # and not from the start, which would end alike
    project.assert_ended_as(old["interrupted"], old["result"])
    project.assert_serves(f"runs:/{old['interrupted']}/model", old)


@first_release
@pytest.mark.parametrize(
    "name",
    [
        "digits",  # built-in data and model, with augmentation and dropout
        "sensors",  # keeps the mean and the standard deviation that it began with
        "table",  # microbatches, an average of the weights, batch norm and a schedule
    ],
)
def test_an_interrupted_run_ends_as_the_unbroken_one_did(release, project, name):
    old = release.expected["experiments"][name]
    output = project.ropeway(f"resume {old['interrupted']} {EDITED if name == 'table' else ''}")
    assert "after step 7" in output.stdout  # and not from the start, which would end alike
    assert ("oneDNN" in output.stdout, "kernels changed" in output.stderr) == (False, False)
    assert ("corrected" in output.stderr) == (name == "table")  # an own model, in microbatches
    project.assert_ended_as(old["interrupted"], old["result"])


@first_release
def test_a_run_that_decayed_its_biases_goes_on_without_that_and_says_so(release, project):
    old = release.expected["experiments"]["attention"]
    output = project.ropeway(f"resume {old['interrupted']} {EDITED}")
    assert "after step 7" in output.stdout and "weight decay spares biases" in output.stderr
    weights = load_file(project.artifact(old["interrupted"], "weights.safetensors"))
    # A key's bias has no gradient, so only decay changes it: by lr = 0.02 in each step.
    (name,) = (x for x in weights if x.endswith("key.bias"))
    later_steps = int(old["result"]["weights.step"]) - 7
    decayed = weights[name] * 0.98**later_steps
    np.testing.assert_allclose(decayed, old["result"]["weights"][name], rtol=1e-3)


@first_release
@pytest.mark.parametrize("device", ["openvino", "mindspore_cpu"])
def test_it_goes_on_through_a_bridge_that_keeps_its_state_in_another_form(
    release, tmp_path, device
):
    if device == "mindspore_cpu":
        needs_mindspore()
    old, project = release.expected["experiments"]["table"], release.unpack(tmp_path)
    output = project.ropeway(f"resume {old['interrupted']} device={device} {EDITED}")
    assert "after step 7" in output.stdout
    project.assert_ended_as(old["interrupted"], old["result"])


@pytest.mark.parametrize(
    ("release", "name"), [(FIRST, "digits"), (FIRST, "table"), (SECOND, "table")], ids=str
)
def test_a_finished_run_reproduces(release, project, name):
    old = release.expected["experiments"][name]
    (repeat,) = project.new_runs(f"reproduce {old['finished']}")
    assert repeat.data.tags["reproduce.settings"] == repeat.data.tags["reproduce.data"] == "same"
    project.assert_ended_as(repeat.info.run_id, old["result"])


@first_release
@pytest.mark.parametrize("name", ["sensors", "attention"])
def test_a_run_whose_result_a_fix_changes_reproduces_or_blames_the_code(release, project, name):
    old = release.expected["experiments"][name]
    with start(f"reproduce {old['finished']}", cwd=project.folder) as process:
        out, err = process.communicate(timeout=600)
    assert process.returncode in (0, 1) and "Traceback" not in err, out + err
    (repeat,) = [
        x for x in runs(project.client) if x.data.tags.get("reproduces") == old["finished"]
    ]
    assert repeat.data.tags["reproduce.data"] == "same"
    if process.returncode == 0:
        project.assert_ended_as(repeat.info.run_id, old["result"])
    else:
        assert re.search(r"What changed: .*\bcode\b", err), err
