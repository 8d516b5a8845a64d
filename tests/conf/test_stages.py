"""From a pipeline's YAML to a job for each stage."""

from pathlib import Path

import pytest

from ropeway.conf.composer import Composer
from ropeway.errors import UserError
from tests.support.driving import job


def stages_of(text, *overrides):
    Path("conf/pipeline").mkdir(parents=True)
    Path("conf/pipeline/mine.yaml").write_text(f"stages: {text}")
    return Composer().job(["pipeline=mine", *overrides]).stages


def test_the_order_follows_from_the_references_and_each_stage_has_its_own_groups():
    stages = stages_of(
        """
      check: {use: parity, steps: 1, inputs: {from_run: fit.weights}, overrides: {device: openvino}}
      fit:
        use: train
        overrides: {device: ascend, model: mlp, model.hidden: [5], optimizer: {lr: 1.0e-5}}
    """,
        "seed=7",
        "optimizer.lr=0.5",
        "device.threads=3",
    )
    fit, check = (stage.job for stage in stages.values())
    assert (list(fit.devices), list(check.devices)) == (
        ["ascend", "mindspore_cpu", "cpu"],
        ["openvino"],
    )
    assert (fit.config.seed, fit.config.optimizer.lr, check.config.device.threads) == (7, 1e-5, 3)
    assert check.config.experiment == fit.config.experiment
    assert check.config.model.options["hidden"] == [5]
    assert check.config.pipeline.stage.options["steps"] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{a: {use: train, after: b}, b: {use: train, after: a}}", "each other: a -> b -> a"),
        (
            "{fit: {use: train}, b: {use: export, inputs: {from_run: fti.weights}}}",
            "Did you mean fit",
        ),
        ("{a: {use: train}, b: {use: export, inputs: {from_run: a}}}", "STAGE.OUTPUT"),
        ("{a: {use: trian}}", "stage a: pipeline=trian is not an option"),
        ("{a: {use: release}}", "has several stages"),
        ("{a: {use: parity, step: 1}}", "Did you mean pipeline.steps"),
        ("{a: {use: train, overrides: {optimizer.lr: -1}}}", "stage a: optimizer.lr=-1 should"),
        ("{a: {after: []}}", "needs either"),
        (
            "{a: {use: train}, "
            "b: {use: gate, inputs: {from_run: a.weights}, overrides: {model: mlp}}}",
            "own model",
        ),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(UserError, match=message):
        stages_of(text)


def test_a_release_takes_no_fallback():
    stages = job("pipeline=release device=ascend device.fallback=cpu").stages
    assert {tuple(stage.job.devices) for stage in stages.values()} == {("ascend",)}


def test_transfer_trains_the_head_and_then_all():
    head, whole = job("experiment=transfer model=resnet18 dataset.path=x").stages.values()
    assert (head.job.config.model.source, head.job.config.model.freeze) == (
        "timm/resnet18.a1_in1k",
        ("body",),
    )
    assert (whole.inputs, whole.job.config.model.freeze) == (
        {"model.pretrained": ("head", "weights")},
        ("*.norm",),
    )
