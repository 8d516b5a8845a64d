"""A device that holds the training split makes the host's batches."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from ropeway.errors import UserError
from ropeway.pipelines.data.augmentation import Augmentation
from ropeway.pipelines.data.source import Examples
from ropeway.pipelines.data.splits import HostRows, Split
from ropeway.pipelines.training import feeding
from ropeway.pipelines.training.batches import Batches
from tests.support.driving import TINY, opened, stage, train

RANDOM = np.random.RandomState(0)
IMAGES = RANDOM.randint(1, 256, (50, 9, 7, 3)).astype("u1")
CLASSES, MASKS = np.arange(50), RANDOM.randint(4, size=(50, 9, 7)).astype("u1")
MOVES = {"crop": 3, "flip": True, "cutout": 4}


def batches_of(examples, **options):
    return Batches(Split(examples, np.arange(49, 4, -1)), 8, total_steps=20, seed=3, **options)


@pytest.mark.parametrize(
    ("examples", "augment"),
    [
        (Examples(IMAGES, CLASSES, weights=CLASSES / 7), {}),
        (Examples({"a": IMAGES, "b": CLASSES * 0.5}), {}),
        (Examples(IMAGES, CLASSES), MOVES),
        (Examples(IMAGES / 7, np.eye(50)), {"cutout": 3}),
        (Examples(IMAGES, MASKS), MOVES | {"outside": -1}),
        (Examples(IMAGES, MASKS), {"cutout": 3}),
        (Examples(IMAGES, IMAGES / 3), {"flip": True}),
    ],
)
@pytest.mark.parametrize(("replicas", "microbatches"), [(1, 1), (2, 2)])
def test_the_batches_have_the_same_bits(examples, augment, replicas, microbatches, monkeypatch):
    monkeypatch.setattr(feeding, "_SLAB_BYTES", 2000)
    batches = batches_of(examples, augment=Augmentation(**augment), microbatches=microbatches)
    with opened(f"device=cpu parallel.devices={replicas}") as target:
        found = feeding.from_the_device(batches, target, 12)(batches, range(3, 8))
    assert {len(x.sharding.device_set) for x in jax.tree.leaves(found[1])} == {replicas}
    found = jax.tree.map(lambda x: np.asarray(x[: 5 * microbatches]), found)
    jax.tree.map(
        lambda *pair: np.testing.assert_array_equal(*pair, strict=True),
        found,
        batches.chunk(range(3, 8)),
    )


@pytest.mark.parametrize(
    ("memory", "changes", "is_held"),
    [
        (1000 + 2 * 45 * (189 + 4), {}, True),
        (999 + 2 * 45 * (189 + 4), {}, False),
        (None, {}, False),
        (10**9, {"total_steps": 5}, False),
        (10**9, {"augment": Augmentation(jitter=0.1)}, False),
        (10**9, {"host_rows": HostRows(range(1), 2)}, False),
    ],
)
def test_a_card_holds_a_split_that_it_reads_often_and_has_room_for(memory, changes, is_held):
    batches = replace(batches_of(Examples(IMAGES, CLASSES)), **changes)
    with opened("device=cpu") as target:
        target.info = replace(target.info, memory=memory)
        assert feeding.should_hold(batches, target, needed=1000) == is_held


@pytest.mark.slow
def test_a_run_ends_with_the_same_weights(capsys):
    overrides = f"{TINY} parallel=data train.steps=9 augment.crop=1 augment.flip=true"
    usual = train(overrides)
    assert "holds the training split" not in capsys.readouterr().out
    held = train(f"{overrides} train.data_on_device=true")
    assert "holds the training split" in capsys.readouterr().out
    assert held.tags["weights.sha256"] == usual.tags["weights.sha256"]


@pytest.mark.parametrize(
    ("override", "need"),
    [("augment.rotate=5", "without augment.rotate"), ("device=openvino", "that JAX drives")],
)
def test_what_only_the_host_can_do_is_refused(override, need):
    with (
        pytest.raises(UserError, match=need),
        stage(f"{TINY} train.data_on_device=true {override}"),
    ):
        pass
