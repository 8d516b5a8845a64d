"""Training with real MindSpore, on its CPU back end."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from ropeway.devices.ascend import ranks, vendor
from ropeway.devices.ascend.kernels import ON_THE_CPU
from ropeway.devices.ascend.source import module_of
from ropeway.devices.ascend.worker import wire
from ropeway.devices.graph.recognition import keep_whole
from ropeway.devices.graph.translate import Translation
from ropeway.errors import RunFailed
from tests.support.driving import TINY, needs_mindspore, opened, stage, train
from tests.support.graph_cases import CASES, as_step
from tests.support.graph_steps import translated
from tests.support.matching import EXPERIMENTS, assert_matches, largest_difference

pytestmark = pytest.mark.slow
# MindSpore's threads spin while they wait, so ranks that share cores are quicker with one each.
MINDSPORE = "device=mindspore_cpu device.threads=1"


@pytest.fixture(autouse=True)
def python():
    needs_mindspore()
    return vendor.find_python(None)[0]


# One rank comes last, since the tests below can then use the same MindSpore process.
@pytest.mark.parametrize(("count", "name"), [*((2, name) for name in EXPERIMENTS), (1, "lenet5")])
def test_mindspore_matches_xla(count, name):
    assert_matches(EXPERIMENTS[name], f"{MINDSPORE} parallel.devices={count}", 10, 1e-4)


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
        ("", "device.jit_level=O1", 1e-5),
        ("", "device.mode=eager", 1e-5),
    ],
)
def test_other_settings_give_xlas_losses(overrides, placement, tolerance):
    ours = train(f"{SMALL} {overrides} {MINDSPORE} {placement}").history["train/loss"]
    assert ours == pytest.approx(train(f"{SMALL} {overrides}").history["train/loss"], abs=tolerance)


def test_bf16_is_rehearsed_with_its_own_rounding():
    def losses(overrides):
        return np.array([*train(f"{SMALL} {overrides}").history["train/loss"].values()])

    ours, precise = losses(f"{MINDSPORE} train.precision=bf16"), losses("")
    assert ours == pytest.approx(losses("train.precision=bf16"), abs=2e-2)
    assert 1e-4 < abs(ours - precise).max() < 2e-2


@pytest.fixture
def traffic(monkeypatch):
    """The sizes of the state's arrays that are sent to the ranks, and of all that come back."""
    sent, received = [], []
    send, receive = wire.send, wire.receive

    def counted_send(stream, fields, arrays):
        sent.extend(x.size for x in arrays if fields.get("request") == "receive")
        send(stream, fields, arrays)

    def counted_receive(stream):
        fields, arrays = receive(stream)
        received.extend(x.size for x in arrays)
        return fields, arrays

    monkeypatch.setattr(wire, "send", counted_send)
    monkeypatch.setattr(wire, "receive", counted_receive)
    return sent, received


def test_frozen_weights_travel_once_and_never_back(traffic):
    overrides = f"{TINY} model=mlp model.hidden=[101] model.freeze=[dense] train.accumulate=2 "
    overrides += "dataset.val_fraction=0.2 dataset.test_size=32 train.epochs=3"
    run = train(f"{overrides} {MINDSPORE}")
    assert [sum(x >= 64 * 101 and x % 101 == 0 for x in way) for way in traffic] == [1, 0]
    assert run.history["val/loss"] == pytest.approx(train(overrides).history["val/loss"], abs=1e-5)


@pytest.mark.parametrize("mode", ["data", "fsdp"])
def test_ranks_accumulate_as_xla_does_and_validate_without_moving_a_weight(traffic, mode):
    overrides = f"{TINY} model=lenet5 train.accumulate=2 train.ema=0.9 dataset.val_fraction=0.2"
    scores = []
    for side in "", f"device=mindspore_cpu device.threads=1 parallel={mode}":
        with stage(f"{overrides} {side}") as built:
            trainer = built.trainer
            trainer.start(trainer.step.initial_state(built.assembly.weights()))
            trainer.program.run(*built.batches.chunk(range(3)))
            sent, received = map(len, traffic)
            scores.append(built.scorer(trainer.eval_weights(), built.assembly.data.val)["loss"])
            moved = traffic[0][sent:], max(traffic[1][received:], default=0)
            scores.append(trainer.read().weights.params)
    assert scores[2] == pytest.approx(scores[0], abs=1e-5)
    assert largest_difference(scores[3], scores[1]) < 1e-5
    assert (moved[0], moved[1] < 500) == ([], True)
    state = sum(traffic[0]) / 2 / built.assembly.network.parameter_count  # with the accumulators
    assert state == pytest.approx({"data": 4, "fsdp": 2}[mode], rel=0.1)


def test_a_run_records_its_operators_and_the_step_that_a_card_would_get():
    run = train(f"{SMALL} {MINDSPORE}")
    folder = run.journal.artifacts / "graph"
    used = json.loads((folder / "operators.json").read_text())
    assert (used["forms"]["batch_norm"], used["calls"]["Conv2DBackpropFilter"]) == ("portable", 2)
    for_a_card = (folder / "ascend_step.py").read_text()
    assert "ConvolutionGrad" in for_a_card
    calls = re.findall(r"(?m)^    v\d+ = (?!ops\.reshape)", for_a_card)
    assert run.metrics["perf/operators_per_step"] == len(calls)


def test_compiling_is_shown_and_has_its_own_time_limit(monkeypatch, capsys):
    slow = "import time; time.sleep(2); STATE = FED = UPDATED = []; step = tuple"
    monkeypatch.setattr(ranks, "_QUIET_SECONDS", 0.5)
    with opened(f"{MINDSPORE} device.mode=eager") as target:
        workers = ranks.acquire(target.settings)
        workers.ask("unload", {0: ()}, keep=[])
        workers.settings = replace(target.settings, timeout=1)
        workers.compile("load", [], program="slow", sources=[slow], condition=None, keep=[])
        assert "MindSpore is compiling, for 1 seconds so far" in capsys.readouterr().out
        workers.settings = replace(target.settings, compile_timeout=1)
        with pytest.raises(RunFailed, match=r"within device\.compile_timeout=1 seconds"):
            workers.compile("load", [], program="slow", sources=[slow], condition=None, keep=[])


def test_every_public_operator_of_the_rehearsal_is_documented_for_ascend_and_cpu(python):
    forms = ON_THE_CPU.lowerings
    steps = (as_step(*case, keep_whole) for case in CASES.values())
    sources = [module_of(Translation(*x, 1, "any", forms).graph, forms).source for x in steps]
    sources += [module_of(translated(SMALL, n, forms).graph, forms).source for n in (1, 2)]
    names = sorted(set(re.findall(r"(?<!\.)\bops\.(\w+)", "".join(sources))))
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
