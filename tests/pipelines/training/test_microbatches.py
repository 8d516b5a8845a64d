"""A batch in pieces: one after the other, or on several hosts."""

from dataclasses import replace

import numpy as np
import pytest

from ropeway.errors import UserError
from ropeway.pipelines.data.splits import HostRows
from tests.support.driving import TINY, stage, train
from tests.support.matching import DATA, SEEDS, largest_difference


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["parallel=data", "device=openvino"])
def test_four_quarter_batches_match_one_whole_batch(placement):
    experiment = f"{DATA} model=mlp schedule=cosine train.steps=20 optimizer.clip_norm=1"

    def by_seed(overrides):
        with stage(f"{experiment} {overrides}") as built:
            for seed in SEEDS:
                built.trainer.start(
                    built.trainer.step.initial_state(built.assembly.network.initial_weights(seed))
                )
                built.trainer.program.run(*replace(built.batches, seed=seed).chunk(range(20)))
                yield built.trainer.program.read().weights.params

    worst = max(map(largest_difference, by_seed(""), by_seed(f"train.accumulate=4 {placement}")))
    print(f"weights {worst:.1e}")
    assert worst < 1e-5


def test_a_run_logs_whole_steps_and_holds_a_quarter_at_a_time():
    experiment = f"{TINY} model=mlp train.steps=6 train.log_every=1"
    whole, parts = train(experiment), train(f"{experiment} train.accumulate=4")
    assert parts.history["train/loss"] == pytest.approx(whole.history["train/loss"], abs=1e-5)
    assert "f32[8,128]" in (parts.journal.artifacts / "graph/jaxpr.txt").read_text()
    with pytest.raises(
        UserError, match=r"among parallel.devices=2 times train.accumulate=3\. Use 30 or 36"
    ):
        train(f"{experiment} parallel=data train.accumulate=3")


@pytest.mark.parametrize(
    "augment",
    ["", "augment.crop=2 augment.flip=true augment.jitter=0.3 augment.cutout=2 augment.rotate=9"],
)
def test_a_host_reads_only_its_rows_and_gets_what_one_process_would(augment):
    with stage(f"{TINY} model=mlp train.accumulate=2 {augment}") as built:
        batches = built.batches
    examples, read = batches.split.examples, []

    class Watched:
        shape, dtype = examples.inputs.shape, examples.inputs.dtype

        def __getitem__(self, rows):
            read.extend(rows)
            return examples.inputs[rows]

    split = replace(batches.split, examples=replace(examples, inputs=Watched()))
    second_of_two = replace(batches, split=split, host_rows=HostRows(range(2, 4), 4, 2))
    own, whole = (each.chunk(range(3))[1] for each in (second_of_two, batches))
    assert len(read) == 3 * 16
    for name, values in whole.items():
        np.testing.assert_array_equal(own[name][:, 8:], values[:, 8:])
