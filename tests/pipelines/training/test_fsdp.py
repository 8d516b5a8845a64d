"""`parallel=fsdp` on one host: the same training, in less memory on each device."""

import jax
import numpy as np
import pytest
from flax import nnx

from ropeway.devices.sharding.layout import Resident
from ropeway.errors import UserError
from ropeway.pipelines.assembly.programs import Programs
from tests.support.driving import TINY, stage, train
from tests.support.matching import DATA, assert_matches, largest_difference, trajectories
from tests.support.numpy_back_end import DEVICE
from tests.support.texts import write_prose

SLOW, THOROUGH = pytest.mark.slow, pytest.mark.thorough
# Wide enough to be sharded, and with sizes that do not divide.
GPT = "model=gpt model.layers=2 model.width=36 model.heads=3 model.hidden=50 task.sample_tokens=4"
MODELS = {
    "mlp": "model=mlp model.hidden=[67,35] optimizer=adam optimizer.clip_norm=0.5",
    "resnet": "model=resnet20 model.blocks=[1,1] model.width=11",
    "gpt": f"{GPT} task=language_model",
}
USUAL = {("mlp", 8): (), ("resnet", 2): SLOW, ("gpt", 4): SLOW}


def fsdp(devices):
    return f"parallel=fsdp parallel.devices={devices}"


def experiment(name):
    return f"{MODELS[name]} {write_prose() if name == 'gpt' else ''}"


@SLOW
@pytest.mark.parametrize(
    ("name", "devices"),
    [
        pytest.param(name, devices, marks=USUAL.get((name, devices), (SLOW, THOROUGH)))
        for name in MODELS
        for devices in (2, 4, 8)
    ],
)
def test_shards_match_one_device(name, devices):
    assert_matches(experiment(name), fsdp(devices), 20, 1e-5)


@SLOW
def test_accumulation_frozen_layers_and_the_moving_average_match_one_device():
    overrides = f"{MODELS['mlp']} model.freeze=[dense.0] train.accumulate=2 train.ema=0.9 "
    overrides += "train.steps=12 train.validate_every=4 train.log_every=1"
    ours, alone = train(f"{overrides} {fsdp(4)}"), train(overrides)
    assert largest_difference(ours.weights, alone.weights) < 1e-5
    for name in "train/loss", "val/loss", "test/loss":
        assert ours.history[name] == pytest.approx(alone.history[name], abs=1e-5)


@SLOW
def test_adapters_and_the_samples_of_a_rematerialised_gpt_match_one_device():
    overrides = f"{experiment('gpt')} model.lora.rank=32 model.remat=true train.steps=6"
    ours, alone = train(f"{overrides} {fsdp(8)}"), train(overrides)
    assert largest_difference(ours.weights, alone.weights) < 1e-5
    assert ours.tags["weights.base_sha256"] == alone.tags["weights.base_sha256"]
    texts = [
        [x.read_text() for x in run.journal.artifacts.glob("samples/*")] for run in (ours, alone)
    ]
    assert sorted(texts[0]) == sorted(texts[1]) != []


@SLOW
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_rounds_as_it_does_with_whole_arrays(precision):
    plain = "model=mlp model.hidden=[67,35] parallel=data parallel.devices=4"
    half = f"{plain} train.precision={precision}"
    ours = trajectories(f"{half} parallel.shard_state=true", 1)
    errors = [
        max(largest_difference(a[0], b[0]) for a, b in zip(ours, other, strict=True))
        for other in (trajectories(half, 1), trajectories(plain, 1))
    ]
    assert errors[0] < 1e-6 < 1e-5 < errors[1]


@SLOW
def test_a_schedule_free_optimizer_is_validated_at_its_own_iterate():
    overrides = "model=mlp train.steps=8 optimizer=sgd ~optimizer.momentum ~optimizer.nesterov "
    overrides += "optimizer._target_=tests.pipelines.training.test_own_models.schedule_free"
    ours, alone = train(f"{overrides} {fsdp(2)}"), train(overrides)
    assert largest_difference(ours.weights, alone.weights) < 1e-5
    assert ours.history["val/loss"] == pytest.approx(alone.history["val/loss"], abs=1e-5)


class WithOwnMean(nnx.Module):
    def __init__(self, num_outputs, rngs, **_):
        self.head, self.mean = (
            nnx.Linear(64, num_outputs, rngs=rngs),
            nnx.BatchStat(np.zeros(64, "f4")),
        )

    def __call__(self, x):
        x = x.reshape(len(x), -1)
        self.mean[...] = x.mean(0)
        return self.head(x)


@pytest.mark.parametrize("mode", ["data", "fsdp"])
def test_replicas_whose_own_statistics_drift_apart_are_noticed(mode, capsys):
    own = "model=mlp model._target_=tests.pipelines.training.test_fsdp.WithOwnMean"
    run = train(f"{TINY} {own} train.steps=1 parallel={mode} train.allow_inexact=true")
    assert run.tags["parallel.replicas_identical"] == "false"
    assert "The replicas' weights differ" in capsys.readouterr().err


def bytes_by_device(tree):
    found = dict.fromkeys(jax.devices(), 0)
    for x in jax.tree.leaves(tree):
        for shard in (x.place if isinstance(x, Resident) else x).addressable_shards:
            found[shard.device] += shard.data.nbytes
    return found


@SLOW
@pytest.mark.parametrize("model", ["mlp", "gpt"])
def test_each_of_8_devices_holds_at_most_a_sixth_of_the_state(model):
    own = {"mlp": "model.hidden=[512,512]", "gpt": write_prose()}[model]

    def held(mode):
        with stage(f"model={model} {own} optimizer=adam parallel={mode} parallel.devices=8") as it:
            it.trainer.program.write(it.trainer.step.initial_state(it.assembly.weights()))
            (size,) = set(bytes_by_device(it.trainer.program.view()).values())
            assert Programs(it.assembly, it._target).footprint().state == size
            return size

    print(f"{(whole := held('data')) / (shard := held('fsdp')):.2f} times less")
    assert shard <= whole / 6


@SLOW
def test_the_compiler_never_holds_a_deep_gpts_weights_at_once():
    overrides = f"{write_prose()} model=gpt model.layers=8 model.width=256 train.batch_size=8"
    with stage(f"{overrides} {fsdp(8)}") as built:
        footprint, weights = built.footprint, 4 * built.assembly.network.parameter_count
        built.scorer.evaluator.compile()
        assert built.scorer.evaluator.program.peak_bytes() < weights / 2
    print(f"a peak of {footprint.total / weights:.2f} times the weights")
    # With whole arrays, the weights and their momentum alone would be twice as large as `weights`.
    assert not footprint.is_lower_bound
    assert footprint.state < footprint.total < weights * 2 / 3


def test_no_device_holds_a_whole_matrix_between_the_steps_of_a_run():
    train(f"model=mlp model.hidden=[333] train.steps=4 train.checkpoint_every=2 {fsdp(4)} {WATCH}")
    assert Watch.seen == {(16, 333)}


class Watch:
    seen = set()  # noqa: RUF012

    def __call__(self, event):
        shards = (shard for x in jax.live_arrays() for shard in x.addressable_shards)
        self.seen |= {x.data.shape for x in shards if x.data.shape[1:] == (333,)}


WATCH = "+callbacks.watch._target_=tests.pipelines.training.test_fsdp.Watch"


def test_one_device_has_nothing_to_share_and_the_state_is_logged_in_every_mode():
    for overrides in "", fsdp(1), DEVICE:
        run = train(f"{TINY} model=mlp train.steps=1 {overrides}")
        assert run.metrics["perf/state_bytes_per_device"] == 2 * 4 * 9610


@pytest.mark.parametrize("device", ["device=openvino", DEVICE])
def test_a_back_end_that_cannot_shard_is_refused(device):
    with pytest.raises(UserError, match="cannot do parallel=fsdp"):
        train(f"{DATA} {device} {fsdp(1)}")


@SLOW
@pytest.mark.parametrize(
    "side", ["device=cpu", pytest.param("device=mindspore_cpu device.threads=1", marks=SLOW)]
)
def test_parity_holds(side):
    overrides = "pipeline=parity pipeline.operators=short model=mlp optimizer.clip_norm=1"
    run = train(f"{overrides} {side} {fsdp(2)}")
    assert run.tags["parity.verdict"] == "ok"
    assert "reduce-scatter" in (run.journal.artifacts / "reports/operators.md").read_text()
    assert np.isfinite(run.metrics["parity/gradient"])
