"""One job on two hosts, which are two processes on loopback."""

import os
import re
import shutil
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from ropeway.pipelines.tracking.journal import Journal
from tests.support.driving import (
    TINY,
    ended,
    family_of,
    free_port,
    history,
    needs_mindspore,
    ropeway,
    runs,
    start,
    train,
    wait_for,
    write_idx,
)
from tests.support.matching import largest_difference
from tests.support.own import PLAIN, WaitAt, callback
from tests.support.own_methods import CONTRASTIVE
from tests.support.texts import SMALL_GPT, write_prose

pytestmark = pytest.mark.slow
# With batch norm, dropout and augmentation, and a test split that four does not divide.
EXPERIMENT = f"{TINY} {PLAIN} dataset.test_size=33 train.steps=20 train.log_every=1 augment.crop=1"


@contextmanager
def two_hosts(arguments, second="", mode="data"):
    meeting = f"parallel={mode} parallel.hosts=2 parallel.coordinator=127.0.0.1:{free_port(2)}"
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                ended(start(f"{arguments} {meeting} parallel.host_index={n} {own}"))
            )
            for n, own in enumerate(["", second])
        ]


def outcomes(hosts):
    return [(*host.communicate(timeout=240), host.returncode) for host in hosts]


def assert_as_on_one_process(mlflow, tolerance):
    (run,), alone = runs(mlflow), train(f"{EXPERIMENT} tracking.dir=alone")
    weights = stored_weights(mlflow, run)
    print(f"weights {largest_difference(weights, alone.weights):.1e}")
    assert largest_difference(weights, alone.weights) < tolerance
    losses = dict(history(mlflow, run, "train/loss"))
    assert losses == pytest.approx(alone.history["train/loss"], abs=tolerance)
    assert run.data.metrics["test/loss"] == pytest.approx(alone.metrics["test/loss"], abs=tolerance)
    assert (run.info.status, run.data.metrics["test/examples"]) == ("FINISHED", 33)
    return run


@pytest.mark.parametrize(
    ("device", "replicas", "tolerance"),
    [("cpu", 4, 1e-5), pytest.param("mindspore_cpu", 4, 1e-4, marks=pytest.mark.thorough)],
)
def test_two_hosts_make_one_run_like_one_processs(mlflow, device, replicas, tolerance):
    if device != "cpu":
        needs_mindspore()
    with two_hosts(f"{EXPERIMENT} device={device} parallel.devices={replicas}") as hosts:
        first, second = outcomes(hosts)
    assert (first[1:], second) == (("", 0), ("", "", 0))
    tags = assert_as_on_one_process(mlflow, tolerance).data.tags
    facts = [tags[f"parallel.{key}"] for key in ("hosts", "replicas", "replicas_identical")]
    assert facts == ["2", str(replicas), "true"]
    assert len(list(Path("outputs").glob("2*"))) == 1


def test_gather_reaches_the_rows_of_another_host(mlflow):
    experiment = f"{TINY} {CONTRASTIVE} dataset.test_size=70 train.steps=10"
    with two_hosts(f"{experiment} parallel.devices=4") as hosts:
        assert [outcome[1:] for outcome in outcomes(hosts)] == [("", 0)] * 2
    (run,), alone = runs(mlflow), train(f"{experiment} tracking.dir=alone")
    assert largest_difference(stored_weights(mlflow, run), alone.weights) < 1e-5
    assert run.data.metrics["test/loss"] == pytest.approx(alone.metrics["test/loss"], abs=1e-5)


def test_a_killed_host_is_named_and_one_process_finishes_the_run(mlflow):
    with two_hosts(f"{EXPERIMENT} train.checkpoint_every=5 {callback(WaitAt, step=12)}") as hosts:
        wait_for(Path("waiting").exists)
        sockets = [s for host in hosts for p in family_of(host) for s in p.net_connections()]
        assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}
        assert any(s.status == psutil.CONN_LISTEN for s in sockets)
        hosts[1].kill()
        Path("go").touch()
        _, errors = hosts[0].communicate(timeout=60)
    assert (hosts[0].returncode, runs(mlflow)[0].info.status) == (1, "FAILED")
    assert re.search(r"Error: Host 1 \(.*\) has died", errors)
    assert "after step 10" in ropeway("resume latest parallel=single").stdout
    assert_as_on_one_process(mlflow, 1e-5)


SHARDED = {
    "mlp": "model=mlp model.hidden=[67,35] optimizer=adam train.ema=0.9",
    "resnet": "model=resnet20 model.blocks=[1,1] model.width=22",
    "gpt": f"{SMALL_GPT} model.width=40 task=language_model task.sample_tokens=4",
}
THOROUGH = pytest.mark.thorough


def stored_weights(mlflow, run):
    return load_file(mlflow.download_artifacts(run.info.run_id, "weights.safetensors", "."))


@pytest.mark.parametrize(
    ("model", "device"),
    [
        ("mlp", "device=cpu parallel.devices=4"),
        pytest.param("resnet", "device=cpu", marks=THOROUGH),
        pytest.param("gpt", "device=cpu", marks=THOROUGH),
        pytest.param("mlp", "device=mindspore_cpu parallel.devices=2", marks=THOROUGH),
    ],
)
def test_each_host_stores_its_shards_and_the_store_alone_resumes_them(mlflow, model, device):
    if "mindspore" in device:
        needs_mindspore()
    experiment = f"{SHARDED[model]} train.steps=20 train.validate_every=5 train.checkpoint_every=5 "
    experiment += write_prose() if model == "gpt" else ""
    with two_hosts(f"{experiment} {device}", "tracking.dir=second", "fsdp") as hosts:
        first, second = outcomes(hosts)
    assert (first[1:], second) == (("", 0), ("", "", 0)), second[1]
    (run,), alone = runs(mlflow), train(f"{experiment} tracking.dir=alone")
    assert largest_difference(stored_weights(mlflow, run), alone.weights) < 1e-5
    assert dict(history(mlflow, run, "val/loss")) == pytest.approx(alone.history["val/loss"], 1e-5)

    stored = sorted(Path("mlruns").rglob("step_*.zip"))
    assert [x.name for x in stored] == sorted(
        Path(record["name"]).name
        for folder in (*Path("outputs").glob("2*"), *Path("second").glob("2*"))
        for record, _ in Journal(folder).read()
        if "checkpoints/step_" in record.get("name", "")
    )[-6:]
    assert len(stored) == 6
    whole = max(alone.journal.artifacts.glob("checkpoints/*")).stat().st_size
    assert max(x.stat().st_size for x in stored) < 0.85 * whole
    for folder in "outputs", "second":
        shutil.rmtree(folder)
    stored[-1].unlink()
    mlflow.update_run(run.info.run_id, "KILLED")
    resumed = ropeway("resume latest device=cpu parallel=single")
    assert "after step 15" in resumed.stdout, resumed.stderr
    assert "lacks another host's" in resumed.stderr
    assert largest_difference(stored_weights(mlflow, runs(mlflow)[0]), alone.weights) < 1e-5


def test_shards_for_stores_that_the_hosts_do_not_share_are_refused():
    own = "tracking.dir=second tracking.uri=sqlite:///second.db"
    with two_hosts(f"{TINY} model=mlp", own, "fsdp") as hosts:
        for _, errors, code in outcomes(hosts):
            assert (code, "a file that not all of them reach" in errors) == (2, True)


@pytest.mark.thorough
def test_a_host_that_hangs_ends_the_other_although_it_waits_in_a_collective(mlflow):
    with two_hosts(f"{TINY} model=mlp train.epochs=999999 parallel.timeout=15") as hosts:
        wait_for(
            lambda: any("train/loss" in x.read_text() for x in Path().glob("outputs/*/*.jsonl"))
        )
        os.kill(hosts[0].pid, signal.SIGSTOP)
        _, errors = hosts[1].communicate(timeout=15 + 20 + 15)
    assert (hosts[1].returncode, "Host 0 (127.0.0.1) has been silent" in errors) == (1, True)


def test_hosts_whose_data_differ_are_refused():
    images = np.zeros((50, 4, 4))
    write_idx(Path("here"), images, np.arange(50) % 2)
    write_idx(Path("there"), images + 1, np.arange(50) % 2)
    with two_hosts("model=mlp dataset=idx dataset.path=here", "dataset.path=there") as hosts:
        for _, errors, code in outcomes(hosts):
            assert (code, "differs from host 0 in its data: train inputs" in errors) == (2, True)
    assert not Path("outputs").exists()
