import resource
from dataclasses import fields, replace

import jax
import numpy as np
import pytest

from ropeway.errors import UserError
from ropeway.pipelines.trained import checkpoints
from ropeway.pipelines.training.loop import Progress
from ropeway.pipelines.training.rules import Best, PlateauState
from ropeway.pipelines.training.state import LossScale
from tests.support.driving import TINY, stage, train


@pytest.fixture
def saved(tmp_path):
    with stage(f"{TINY} model=resnet_block optimizer=adam train.precision=fp16") as built:
        weights = (
            built.assembly.network.initial_weights(0),
            built.assembly.network.initial_weights(1),
        )
        state = built.trainer.step.initial_state(weights[0])._replace(
            loss_scale=LossScale(np.float32(8), np.int32(5))
        )
    best = Best(3, {"loss": 0.1}, weights[1], mark=-np.inf, waited=2)
    checkpoint = checkpoints.Checkpoint(state, Progress(7, best, [{"loss": 1 / 3}]))
    checkpoints.save(tmp_path / "c.zip", checkpoint, tmp_path)
    return tmp_path / "c.zip", checkpoint, built.trainer.step.state_shapes()


def test_everything_comes_back(saved):
    file, before, like = saved
    after = checkpoints.load([file], like)
    arrays = [(c.state, c.progress.best.weights) for c in (before, after)]
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), *arrays)
    best = after.progress.best
    assert (after.progress.step, after.progress.unlogged) == (7, [{"loss": 1 / 3}])
    assert (best.step, best.scores, best.mark, best.waited) == (3, {"loss": 0.1}, -np.inf, 2)


def test_every_field_of_the_progress_is_stored(saved, tmp_path):
    file, checkpoint, like = saved
    before = replace(checkpoint.progress, stopped=True, validated=6, plateau=PlateauState(0.5))
    checkpoints.save(file, replace(checkpoint, progress=before), tmp_path)
    after = checkpoints.load([file], like).progress
    assert replace(after, best=None) == replace(before, best=None)
    assert all(getattr(before, x.name) != getattr(Progress(), x.name) for x in fields(Progress))


def test_a_full_disk_leaves_the_earlier_checkpoint_and_no_draft(saved, tmp_path):
    file, checkpoint, _ = saved
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            checkpoints.save(file, checkpoint, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_bytes() == before
    assert not [*tmp_path.glob(".checkpoint-*")]


def test_a_cut_or_a_flipped_bit_in_the_weights_is_noticed(saved):
    file, _, like = saved
    whole = file.read_bytes()
    middle = len(whole) // 2
    for damaged in (
        b"",
        whole[:middle],
        whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :],
    ):
        file.write_bytes(damaged)
        with pytest.raises(checkpoints.Damaged):
            checkpoints.load([file], like)


def test_another_model_is_refused_by_leaf(saved):
    file, _, like = saved
    like.weights.params["head.bias"] = np.zeros(3)
    with pytest.raises(UserError, match=r"head\.bias is \(10,\) there and \(3,\) here"):
        checkpoints.load([file], like)


def steps_saved(overrides):
    folder = train(f"{TINY} model=mlp {overrides}").journal.artifacts / "checkpoints"
    return sorted(int(file.stem.removeprefix("step_")) for file in folder.iterdir())


def test_checkpoints_come_by_steps_by_time_and_at_the_end():
    assert steps_saved("train.steps=23 train.checkpoint_every=5") == [15, 20, 23]
    assert steps_saved("train.steps=23") == [23]
    assert (
        steps_saved("train.steps=23 train.checkpoint_seconds=1e-9 train.checkpoints_kept=99")[0]
        == 1
    )


def test_deterministic_kernels_are_options_that_xla_knows():
    assert (
        train(f"{TINY} model=mlp train.steps=2 train.deterministic=true").tags["weights.step"]
        == "2"
    )
