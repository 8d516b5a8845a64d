"""Training with real MindSpore, on its CPU back end."""

import json
import re
import subprocess

import pytest

from ropeway.devices.ascend import vendor
from ropeway.devices.ascend.source import module_source
from ropeway.devices.graph.translate import Translation
from tests.devices.cases import CASES, as_step
from tests.driving import TINY, needs_mindspore, stage, train
from tests.matching import EXPERIMENTS, assert_matches

pytestmark = pytest.mark.slow
# MindSpore's threads spin while they wait, so ranks that share cores are quicker with one each.
MINDSPORE = "device=mindspore_cpu device.threads=1"


@pytest.fixture(autouse=True)
def python():
    needs_mindspore()
    return vendor.find_python(None)[0]


# One rank comes last, since the tests below can then use the same MindSpore process.
@pytest.mark.parametrize(("ranks", "name"), [*((2, name) for name in EXPERIMENTS), (1, "lenet5")])
def test_mindspore_matches_xla(ranks, name):
    assert_matches(EXPERIMENTS[name], f"{MINDSPORE} parallel.devices={ranks}", 10, 1e-4)


SMALL = f"{TINY} model=resnet_block model.channels=4 train.steps=4 train.log_every=1"


@pytest.mark.parametrize(
    ("overrides", "placement", "tolerance"),
    [
        ("train.precision=fp16", "", 1e-2),
        (
            "optimizer=adamw optimizer.clip_norm=0.1 train.label_smoothing=0.1",
            "",
            1e-5,
        ),
        ("", "device.mode=eager", 1e-5),
    ],
)
def test_other_settings_give_xlas_losses(overrides, placement, tolerance):
    ours = train(f"{SMALL} {overrides} {MINDSPORE} {placement}").history["train/loss"]
    assert ours == pytest.approx(train(f"{SMALL} {overrides}").history["train/loss"], abs=tolerance)


def test_every_emitted_operator_is_documented_for_ascend_and_cpu(python):
    sources = [
        module_source(Translation(*as_step(*case), 1, "any").graph) for case in CASES.values()
    ]
    with stage(f"{SMALL} device=mindspore_cpu parallel=data") as built:
        sources.append(built.trainer.program.listings()["mindspore_step.py"])
    names = sorted(set(re.findall(r"\bops\.(\w+)", "".join(sources))))
    script = "import json, sys; from mindspore import ops\n"
    script += "print(json.dumps({name: getattr(ops, name).__doc__ for name in sys.argv[1:]}))"
    docs = json.loads(subprocess.check_output([python, "-c", script, *names]).splitlines()[-1])
    platforms = {
        name: "".join(re.findall(r"Supported Platforms:\s*(.*)", doc)) for name, doc in docs.items()
    }
    assert {"Conv2D", "AllReduce", "Depend"} <= platforms.keys()
    assert [name for name, doc in docs.items() if "deprecated" in doc] == ["unsorted_segment_sum"]
    assert not {
        name: line for name, line in platforms.items() if "Ascend" not in line or "CPU" not in line
    }
