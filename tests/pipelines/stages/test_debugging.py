"""The debug modes, and what a user sees of a fault in their own code."""

import os
import pty
import re
import select
from pathlib import Path

import pytest

from ropeway.errors import Diverged
from tests.support import faulty, own_tasks
from tests.support.driving import TINY, ropeway, runs, start, states, train
from tests.support.own import Gap, callback
from tests.support.own_tasks import using

FAULTY = using(own_tasks.two_classes, faulty.Faulty)


def line_of(fault):
    lines = Path(faulty.__file__).read_text().splitlines()
    return f'faulty.py"?, line {1 + next(n for n, x in enumerate(lines) if f"fault: {fault}" in x)}'


@pytest.mark.parametrize(
    ("fault", "more", "words"),
    [
        ("layer", "", r"loss became NaN at step 1.* from log in the layer middle \(Logarithm\)"),
        ("layer", "parallel=fsdp train.accumulate=2", "from log in the layer middle"),
        ("gradient", "", "A weight became NaN at step 1.* in the gradient of the layer middle"),
        ("validation", "", "validation loss became NaN at step 3.* acos in the model itself"),
        ("loss", "task._target_=tests.support.faulty.Careless", "from log1p in the loss"),
    ],
)
def test_nans_names_the_layer_the_operation_and_the_line(fault, more, words):
    with pytest.raises(Diverged, match=f"{words}.*{line_of(fault)}"):
        train(f"{FAULTY} +model.fault={fault} debug=nans {more}")


def test_nans_changes_no_result_and_is_offered_when_a_run_diverges():
    sound = f"{FAULTY} +model.fault=none train.steps=5"
    assert (
        train(sound).tags["weights.sha256"] == train(f"{sound} debug=nans").tags["weights.sha256"]
    )
    with pytest.raises(Diverged, match="debug=nans names the layer"):
        train(f"{FAULTY} +model.fault=layer")


def test_overfit_fits_one_batch_without_augmenting_it():
    run = train("model=mlp model.dropout=0 debug=overfit augment.crop=3")
    losses = run.history["val/loss"]
    assert (losses[0] > 2, losses[300] < 0.01, "test/loss" in run.metrics) == (True, True, False)
    assert run.history["train/loss"][300] == pytest.approx(losses[300], rel=0.1)


def test_the_last_steps_are_logged_before_they_are_validated():
    found = train(f"model=mlp debug=quick {callback(Gap)}").metrics
    assert found["gap"] == found["val/loss"] - found["train/loss"]


def test_quick_takes_a_few_steps_of_every_phase_and_leaves_nothing(tmp_path, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")
    shown = ropeway("model=mlp debug=quick train.epochs=500", env={"TMPDIR": str(scratch)}).stdout
    assert re.search(r"(?s)step 3/3 .*Best val .*Test .*examples 64.*Stored +nothing", shown)
    assert list(tmp_path.iterdir()) == list(scratch.glob("ropeway-*")) == []


@pytest.mark.slow
def test_quick_reads_the_store_and_writes_nothing_to_it(mlflow):
    ropeway(small := "model=mlp train.epochs=1")
    before = {path: path.stat().st_size for path in Path().rglob("*")}
    assert "examples 64" in ropeway("pipeline=evaluate from_run=latest debug=quick").stdout
    assert "seed=1  finished" in ropeway(f"-m {small} seed=0,1 debug=quick sweep.workers=1").stdout
    release = ropeway(f"{small} pipeline=release pipeline.threshold=0 debug=quick").stdout
    assert set(states(release).values()) == {"ran"}
    for refused in "pipeline=register", "pipeline=release":
        assert "debug=quick" in ropeway(f"{refused} from_run=latest debug=quick", code=2).stderr
    assert {path: path.stat().st_size for path in Path().rglob("*")} == before
    assert (len(runs(mlflow)), mlflow.search_registered_models()) == (1, [])


@pytest.mark.parametrize("how", ["", pytest.param("-m seed=range(1)", marks=pytest.mark.slow)])
def test_an_error_shows_the_users_frames_and_no_others(how):
    shown = ropeway(f"{how} {FAULTY} +model.fault=shape", code=1).stderr
    assert re.search(rf"(?s)Your code.*{line_of('shape')}.*x @ jnp.ones.*TypeError: dot_gen", shown)
    assert shown.count("File ") == 1


@pytest.mark.slow
def test_hydra_full_error_adds_the_whole_traceback():
    with start(f"{FAULTY} +model.fault=shape", env={"HYDRA_FULL_ERROR": "1"}) as process:
        own, _, whole = process.communicate()[1].partition("Traceback")
    assert (own.count("File "), "network.py" in whole, process.returncode) == (1, True, 1)


def test_a_module_that_fails_as_it_is_imported_shows_the_line():
    Path("broken.py").write_text("import os\nos.nothing\n")
    shown = ropeway(f"{TINY} model._target_=broken.Net", code=2).stderr
    assert re.search(r'broken.py", line 2', shown)


STOPS = """
def callback(event):
    if event.step == 10:
        secret = 6 * 7
        breakpoint()
        return True
"""
STOPPING = f"{TINY} model=mlp +callbacks.a={{_target_:stops.callback,_partial_:true}}"


@pytest.mark.slow
def test_a_breakpoint_gets_the_terminal_from_the_progress_bar(mlflow):
    Path("stops.py").write_text(
        STOPS.replace("event.step", "type(event).__name__ == 'Logged' and event.step")
    )
    ours, theirs = pty.openpty()

    def screen_until(text):
        screen = b""
        while text not in screen:
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 4096)
        return screen

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with start(STOPPING, env={"TERM": "xterm"}, fresh=True, **streams) as process:
        try:
            assert b"stops.py(" in screen_until(b"(Pdb) ")
            assert not select.select([ours], [], [], 1)[0]  # nothing draws over the prompt
            os.write(ours, b"p secret\nc\n")
            assert b"42" in screen_until(b"Open it")
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.slow
def test_a_breakpoint_in_a_worker_says_how_to_reach_it(mlflow):
    Path("stops.py").write_text(STOPS)
    shown = ropeway(f"-m {STOPPING} seed=range(1)", code=1).stderr
    assert re.search("stops.py, line 5, is in a worker process.*without -m", shown)
