"""Choosing the operators' forms. The CPU stands in for a card on which no compiled form runs."""

import json
import re
from contextlib import closing
from dataclasses import replace
from functools import partialmethod

import jax.numpy as jnp
import numpy as np
import pytest

from ropeway.devices.ascend import kernels, vendor
from ropeway.devices.ascend.compiled import COMPILED
from ropeway.devices.ascend.kernels import Kernels, SampleRunner
from ropeway.devices.ascend.lowerings import CORE, PORTABLE
from ropeway.devices.ascend.ranks import Ranks, RankSettings
from ropeway.devices.ascend.samples import Sample, samples
from ropeway.devices.ascend.target import MindSporeTarget
from ropeway.devices.graph.ir import OPERATORS, SHARDING, WHOLE
from ropeway.devices.target import require_precision
from ropeway.errors import RunFailed, UserError
from tests.support.driving import TINY, needs_mindspore, opened, train
from tests.support.own import PLAIN

SLOW = pytest.mark.slow
SAMPLES = list(samples())


def of(op):
    return [sample for sample in SAMPLES if sample.op == op]


@pytest.fixture(scope="module")
def settings():
    with opened("device=mindspore_cpu device.threads=1") as target:
        return target.settings


@pytest.fixture(scope="module")
def trials(settings):
    with closing(SampleRunner(settings)) as trials:
        yield trials


def test_a_card_has_every_operator_and_a_sample_of_each_that_has_a_choice_of_forms():
    assert CORE.keys() == {*OPERATORS}
    assert kernels.ON_A_CARD.lowerings.keys() == {*OPERATORS, *WHOLE, *SHARDING}
    assert {sample.op for sample in SAMPLES} >= {*COMPILED, *WHOLE} - {*SHARDING}


@SLOW
@pytest.mark.parametrize("op", sorted({sample.op for sample in SAMPLES} & {*PORTABLE}))
def test_a_portable_form_gives_what_the_decomposition_does(trials, op):
    assert trials.failure(of(op), CORE | {op: PORTABLE[op]}, ["fp32", "fp16"]) == ""


@SLOW
@pytest.mark.parametrize("op", sorted(COMPILED.keys() - SHARDING))
def test_mindspore_accepts_a_compiled_forms_arguments_and_lacks_at_most_its_kernel(trials, op):
    for sample in of(op):
        why = trials.failure([sample], CORE | {op: COMPILED[op]}, ["fp32"])
        assert why == "" or re.search(r"Unsupported op \[\w+\] on CPU", why)


@SLOW
@pytest.mark.parametrize("op", ["attention", "attention_grad"])
def test_mindspore_accepts_the_fused_attention_which_only_half_precision_gets(trials, op):
    for sample in of(op):
        why = trials.failure([sample], CORE | {op: COMPILED[op]}, ["fp16"])
        assert re.search(r"Unsupported op \[FlashAttentionScore(Grad)?\] on CPU", why)


@SLOW
def test_a_buffer_splits_into_more_parts_than_mindspore_takes_at_once(trials):
    def reordered(x):
        return jnp.concatenate(jnp.split(x, np.arange(1, 300) * 3 // 2)[::-1])

    sample = Sample("split", reordered, [np.arange(450, dtype=np.float32)])
    assert trials.failure([sample], CORE | {"split": PORTABLE["split"]}, ["fp32"]) == ""


def unbiased(call, node, *operands):
    y, mean, variance = PORTABLE["batch_norm"](call, node, *operands)
    return [y, mean, call("ops.mul", variance, 8 / 7)]


@SLOW
@pytest.mark.parametrize(
    ("op", "form", "why"),
    [
        ("batch_norm", unbiased, "in fp32, its result is off by 1.4e-01"),
        ("relu", lambda call, _, x: call("ops.relu", x, 1, 2, 3), "takes 2 positional arguments"),
        ("relu", lambda call, _, x: call("ops.ravel", x), "its results have the shapes"),
    ],
)
def test_a_form_that_means_something_else_fails(trials, op, form, why):
    assert why in trials.failure(of(op), CORE | {op: form}, ["fp32"])


@SLOW
def test_a_card_falls_back_with_a_warning_and_the_result_is_remembered(
    settings, monkeypatch, tmp_path
):
    def crash(call, _node, x):
        return call.define("crash", "__import__('os').abort()") and x

    monkeypatch.setenv("ROPEWAY_CACHE", str(tmp_path))
    monkeypatch.setitem(COMPILED, "relu6", crash)
    chosen = ["matmul", "relu6", "argmax", "conv_kernel_grad", "layer_norm"]
    monkeypatch.setattr(kernels, "samples", lambda: [of(op)[0] for op in chosen])
    found = kernels.cached_kernels(settings, "compiled", {"chip": "one"})
    forms = ["portable", "decomposed", "compiled", "portable", "decomposed"]
    assert (list(map(found.form_of, chosen)), found.has_bf16) == (forms, False)
    assert "was ended by SIGABRT" in found.failures["relu6"]["compiled"]
    assert "conv_kernel_grad (portable), layer_norm (decomposed)" in found.warning
    assert found.lowerings["conv_kernel_grad"] is PORTABLE["conv_kernel_grad"]
    assert "layer_norm" not in found.lowerings

    unable = replace(settings, python="false")
    assert kernels.cached_kernels(unable, "compiled", {"chip": "one"}) == found
    with pytest.raises(RunFailed, match="Rank 0 exited"):
        kernels.cached_kernels(unable, "compiled", {"chip": "another"})
    (file,) = tmp_path.rglob("*.json")

    file.write_text(file.read_text().replace('"has_bf16": false', '"has_bf16":  true'))
    with pytest.raises(RunFailed, match="Rank 0 exited"):  # so the forms are checked again
        kernels.cached_kernels(unable, "compiled", {"chip": "one"})


@pytest.mark.thorough
def test_device_ascend_trains_with_the_forms_that_passed_and_records_the_others(
    monkeypatch, tmp_path, capsys
):
    """All of the path to a card, but that the worker is told to open the CPU."""
    needs_mindspore()
    for name in "davinci4", "davinci5", "davinci_manager":
        (tmp_path / "dev").mkdir(exist_ok=True)
        (tmp_path / "dev" / name).touch()
    monkeypatch.setenv("ROPEWAY_CACHE", str(tmp_path))
    monkeypatch.setattr(vendor, "ROOT", tmp_path)
    monkeypatch.setattr(vendor, "ask_npus", lambda *_: {"count": 2, "chip": "CPU", "versions": {}})
    command = RankSettings.command
    on_the_cpu = {"target": "CPU", "collectives": "mccl"}
    monkeypatch.setattr(RankSettings, "command", partialmethod(command, **on_the_cpu))

    experiment = f"{TINY} {PLAIN} train.steps=3 train.log_every=1"
    run = train(f"{experiment} device=ascend parallel=data device.threads=1")
    shown = capsys.readouterr()
    assert "Checking each of MindSpore's operators" in shown.out
    assert re.search(r"Warning: These fail their check.* conv \(portable\)", shown.err)
    assert (run.tags["device.actual"], run.tags["ascend.cards"]) == ("ascend", "4,5")
    assert "layer_norm" in run.tags["ascend.failed_checks"]
    used = json.loads((run.journal.artifacts / "graph/operators.json").read_text())
    assert (used["forms"]["conv"], used["forms"]["argmax"]) == ("portable", "compiled")
    assert run.metrics["perf/operators_per_step"] == sum(used["calls"].values())
    expected = train(experiment).history["train/loss"]
    assert run.history["train/loss"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(UserError, match=r"cannot do train\.precision=bf16"):
        train(f"{experiment} device=ascend train.precision=bf16")
    assert "Checking" not in capsys.readouterr().out


@SLOW
def test_a_rank_that_is_on_another_card_than_its_own_stops(settings, monkeypatch):
    monkeypatch.setattr(RankSettings, "command", partialmethod(RankSettings.command, card=3))
    with pytest.raises(RunFailed, match="moved this rank from card 3 to card 0"):
        Ranks(settings).ask("unload", {0: ()}, keep=[])


def test_a_core_operator_without_a_sound_form_is_named():
    found = Kernels("compiled", False, {"conv": {"compiled": "off", "portable": "off"}})
    assert (found.broken, found.lowerings["conv"]) == (["conv"], PORTABLE["conv"])
    assert found.warning.startswith("No form of conv passes")


def test_fp16_is_refused_on_the_first_910_alone(settings):
    def card(chip, has_bf16):
        found = Kernels("compiled", has_bf16)
        return MindSporeTarget(settings, found, {}, name="ascend", hardware=chip, versions={})

    for chip in "Ascend910A", "Ascend910B", "Ascend910ProB":
        with pytest.raises(UserError, match=r"cannot do train\.precision=fp16"):
            require_precision(card(chip, False), "fp16")
    require_precision(card("Ascend910B3", False), "fp16")
    require_precision(card("Ascend910B", True), "fp16")
