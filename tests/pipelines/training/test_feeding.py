"""The next chunk is made and sent while this one runs, and a run says if it had to wait."""

import threading
import time
from dataclasses import replace

import jax
import numpy as np
import pytest

from ropeway.devices.graph.shortcut import shortcut_of
from ropeway.pipelines.stages import recorder
from ropeway.pipelines.training import loop
from tests.devices.steps import translated
from tests.driving import TINY, stage, train


def test_a_chunk_is_sent_while_the_one_before_it_runs_and_in_order(monkeypatch):
    with stage(f"{TINY} model=mlp train.steps=6") as built:
        trainer, send = built.trainer, built.trainer.program.send
        arrived, taken = [threading.Event() for _ in range(6)], []

        def watched(now, rows):
            (step,), run = now.step, send(now, rows)
            arrived[step].set()

            def run_until_the_next_has_arrived():
                assert step == 5 or arrived[step + 1].wait(30)
                taken.append(step)
                return run()

            return run_until_the_next_has_arrived

        trainer.start(start := trainer.step.initial_state(built.assembly.weights()))
        with monkeypatch.context() as patch:
            patch.setattr(trainer.program, "send", watched)
            list(loop.train(trainer, built.batches, loop.Progress(), pauses=(1,)))
        ours = trainer.read()
        trainer.start(start)
        trainer.program.run(*built.batches.chunk(range(6)))
        jax.tree.map(np.testing.assert_array_equal, ours, trainer.read())
    assert taken == [*range(6)]


def slowly(inputs, random):
    time.sleep(0.1)
    return inputs


def test_a_run_that_waits_for_its_data_says_so(capsys, monkeypatch):
    overrides = f"{TINY} model=mlp train.steps=6"
    train(overrides)
    assert "waited for data" not in capsys.readouterr().out
    monkeypatch.setattr(recorder, "_LONG_WAIT_SECONDS", 0.1)
    run = train(
        f"{overrides} +augment.own.slow._target_=tests.pipelines.training.test_feeding.slowly"
    )
    share = run.metrics["perf/data_wait_share"]
    assert f"The device waited for data for {share:.0%} of the" in capsys.readouterr().out


def test_validation_takes_the_weights_where_they_are():
    with stage(f"{TINY} model=mlp parallel=data train.ema=0.9") as built:
        trainer, evaluator = built.trainer, built.scorer.evaluator
        trainer.start(trainer.step.initial_state(built.assembly.weights()))
        evaluator.compile()
        evaluator.program.write((trainer.eval_weights(), None))
        ours, theirs = (
            [shard.data.unsafe_buffer_pointer() for shard in x["head.kernel"].addressable_shards]
            for x in (evaluator.program.view()[0].params, trainer.program.view().average.params)
        )
    assert ours == theirs


def test_xla_reduces_accumulated_gradients_only_in_the_branch_of_the_last_microbatch():
    with stage(f"{TINY} model=mlp parallel=data train.accumulate=4") as built:
        jaxpr = built.trainer.program.listings()["jaxpr.txt"]
    assert jaxpr.count("psum") == jaxpr.count("cond[") == 1
    assert jaxpr.index("cond[") < jaxpr.index("name=mean_over_replicas")


@pytest.mark.parametrize("settings", ["", "train.precision=fp16 train.ema=0.9 optimizer=adam"])
def test_a_bridge_has_a_graph_without_collectives_for_the_other_microbatches(settings):
    translation = translated(f"{TINY} model=mlp train.accumulate=4 {settings}", replicas=2)
    condition, shorter = shortcut_of(translation.graph)
    assert (len(translation.graph.collectives), len(shorter.collectives)) == (1, 0)
    with stage(f"{TINY} model=mlp train.accumulate=4") as built:
        fed = translation.fed(*built.batches.chunk(range(2)))
    assert fed[condition][:, 0].tolist() == [False, False, False, True] * 2
    assert shortcut_of(translated(f"{TINY} model=mlp {settings}", replicas=2).graph) is None


def test_slices_on_threads_change_no_draw(monkeypatch):
    overrides = "augment.crop=2 augment.flip=true augment.jitter=0.3 augment.cutout=2"
    with stage(f"{TINY} model=mlp {overrides}") as built:
        batches = built.batches
    monkeypatch.setattr("ropeway.pipelines.training.batches._SLICE_BYTES", 100)
    monkeypatch.setattr("ropeway.pipelines.training.batches.usable_cores", lambda: 3)
    # A function of the user's makes it take the whole batch with one plain `RandomState`.
    whole = replace(batches, augment=replace(batches.augment, own={"same": lambda x, _: x}))
    jax.tree.map(np.testing.assert_array_equal, batches.chunk(range(3)), whole.chunk(range(3)))
