"""One bad thing costs only itself."""

import http.server
import os
import pty
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import requests
from packaging.version import Version
from PIL import Image

from tests.support.driving import (
    ROOT,
    TINY,
    ended,
    history,
    ropeway,
    runs,
    serving,
    start,
    train,
    wait_for,
)
from tests.support.own import WaitAt, callback

pytestmark = pytest.mark.slow
SMALL = f"{TINY} model=mlp train.steps=20 train.log_every=5"


def test_a_damaged_receipt_or_journal_costs_one_warning(mlflow):
    resumed, broken = train(SMALL).journal, train(SMALL).journal
    (broken.folder / "journal.jsonl").write_bytes(bytes(500))
    assert ropeway(f"resume {resumed.id} train.steps=25").stderr.count("Warning") == 1
    newest = max(Path("outputs").glob("2*"), key=lambda folder: folder.stat().st_mtime)
    (newest / "receipt.json").write_text("")
    (newest.parent / ".pending" / newest.name).touch()
    assert ropeway("runs").stderr.count("A damaged receipt was set aside") == 1
    assert ropeway("runs").stderr == ""
    (run,) = runs(mlflow)
    assert run.info.status == "FINISHED"
    assert [step for step, _ in history(mlflow, run, "train/loss")] == [5, 10, 15, 20, 25]


def test_a_damaged_compilation_cache_is_rebuilt(mlflow, tmp_path):
    own_cache = {"ROPEWAY_CACHE": str(tmp_path / "cache")}
    ropeway(SMALL, env=own_cache)
    entries = list(Path("cache/xla").rglob("program"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:40])
    assert ropeway(SMALL, env=own_cache).stderr == ""
    assert len({run.data.tags["weights.sha256"] for run in runs(mlflow)}) == 1
    assert min(entry.stat().st_size for entry in entries if entry.exists()) > 40
    assert any(entry.exists() for entry in entries)


def test_a_folder_with_any_name_holds_its_own_store_also_after_a_move(tmp_path):
    def folders():  # an older MLflow leaves an empty one, named with the URI's escapes
        is_old = Version(version("mlflow")) < Version("3.18")
        return [x for x in tmp_path.iterdir() if not is_old or any(x.iterdir())]

    (folder := tmp_path / "what now? 50%20").mkdir()
    splits = "dataset.val_fraction=0.25 dataset.test_size=16"
    ropeway(f"pipeline=release {SMALL} {splits} pipeline.threshold=0", cwd=folder)
    assert folders() == [folder]
    moved = folder.rename(tmp_path / "#2; 100%")
    ropeway("pipeline=evaluate from_run=latest pipeline.split=val", cwd=moved)
    assert folders() == [moved]


def test_a_server_that_hangs_costs_only_the_wait():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        store = f"tracking.uri=http://127.0.0.1:{silent.getsockname()[1]} tracking.wait=2"
        started = time.monotonic()
        assert "They wait on disk" in ropeway(f"{SMALL} {store}").stderr
        assert "The sweep goes on" in ropeway(f"-m {SMALL} seed=range(1) {store}").stderr
        assert "Cannot get runs" in ropeway(f"runs {store}", code=2).stderr
    assert time.monotonic() - started < 120  # MLflow's own limit for a single request


@contextmanager
def flaky(url, failures):
    """A proxy that answers 503 for as long as `failures` has entries. Yields its URL."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if failures:
                code, content = failures.pop(), b""
            else:
                kind = {"Content-Type": self.headers.get("Content-Type")}
                answer = requests.request(self.command, url + self.path, data=body, headers=kind)
                code, content = answer.status_code, answer.content
            self.send_response(code)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def test_a_server_that_answers_503_twice_fails_nothing(mlflow):
    failures = []
    with serving() as (url, _), flaky(url, failures) as proxy:
        for command in SMALL, "runs", "resume latest train.steps=25":
            failures += [503, 503]
            assert (ropeway(f"{command} tracking.uri={proxy}").stderr, failures) == ("", [])
    (run,) = runs(mlflow)
    assert (run.info.status, history(mlflow, run, "train/loss")[-1][0]) == ("FINISHED", 25)


def test_closing_the_terminal_saves_a_checkpoint(mlflow):
    arguments = f"{SMALL} train.steps=1000000 {callback(WaitAt, step=10)}".split()
    Path("go").touch()
    terminal, theirs = pty.openpty()
    without_nohup = "env", "--default-signal=HUP"  # in case the tests run under it
    command = [*without_nohup, "setsid", "--ctty", sys.executable, ROOT / "run.py", *arguments]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **streams)
    with ended(process):
        os.close(theirs)
        while not Path("waiting").exists():
            os.read(terminal, 4096)
        os.close(terminal)
        assert process.wait(120) == 128 + signal.SIGHUP
    (run,) = runs(mlflow)
    assert (run.info.status, "is saved" in run.data.tags["error"]) == ("KILLED", True)
    assert mlflow.list_artifacts(run.info.run_id, "checkpoints")


def test_added_steps_at_a_rate_of_zero_are_refused_and_a_cut_schedule_is_announced(mlflow):
    ropeway(f"{SMALL} schedule=cosine")
    refusal = ropeway("resume latest train.steps=60", code=2).stderr
    assert "Add schedule.horizon=60" in refusal
    output = ropeway("resume latest train.steps=40 schedule.horizon=60").stdout
    assert "it spans 60 steps, so the run ends before it does" in output
    (run,) = runs(mlflow)
    assert min(rate for _, rate in history(mlflow, run, "train/lr")) > 0


@pytest.mark.parametrize("restored_in_time", [True, False])
def test_a_run_that_is_deleted_and_restored_loses_nothing(restored_in_time, mlflow):
    with ended(start(f"{SMALL} {callback(WaitAt, step=10)}")) as process:
        wait_for(lambda: runs(mlflow) and "train/loss" in runs(mlflow)[0].data.metrics)
        mlflow.delete_run(run_id := runs(mlflow)[0].info.run_id)
        if restored_in_time:
            (journal,) = Path("outputs").glob("2*/journal.jsonl")
            with journal.open("a") as file:
                file.write('\n{"kind": "tags", "time": 0, "values": {"meanwhile": "kept"}}\n')
            time.sleep(2.5)  # for the courier to meet the deleted run
            mlflow.restore_run(run_id)
        Path("go").touch()
        warning = process.communicate(timeout=120)[1]
    assert ("was deleted in MLflow" in warning) != restored_in_time
    if not restored_in_time:
        assert ropeway("runs").stderr == ""
        mlflow.restore_run(run_id)
        ropeway("runs")
    (run,) = runs(mlflow)
    assert (run.info.status, "meanwhile" in run.data.tags) == ("FINISHED", restored_in_time)
    assert [step for step, _ in history(mlflow, run, "train/loss")] == [5, 10, 15, 20]
    assert mlflow.list_artifacts(run_id, "model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model=mlp model.hidden=[2000000,2000000]", "TiB of memory"),
        ("model=mlp model.hidden=[2000000,2000000] pipeline=benchmark", "model.hidden=[2000000,"),
        ("parallel=data parallel.devices=4096", "parallel.devices=4096 needs 4,096 threads"),
    ],
)
def test_what_cannot_fit_is_refused_from_its_shapes(arguments, message, tmp_path):
    assert message in ropeway(arguments, code=2).stderr
    assert not list(tmp_path.iterdir())


def test_control_characters_never_reach_the_terminal(mlflow):
    nasty = "\x1b]0;title\x07\x1b[2J\x9b\u202e"
    for number in range(40):
        (folder := Path(f"images/{nasty}{number % 2}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8), number, np.uint8)).save(folder / f"{number}.png")
    Path("t.csv").write_text(f"a,{nasty}\n" + "1,2\n3,4\n" * 20, encoding="utf-8")
    mlflow.create_run(mlflow.create_experiment("ropeway"), run_name=nasty)
    results = [
        ropeway("pipeline=audit dataset=image_folder dataset.path=images"),
        ropeway("dataset=table dataset.path=t.csv dataset.label_column=title", code=2),
        ropeway("runs"),
    ]
    for result in results:
        text = result.stdout + result.stderr
        assert ("\\x1b]0;title\\x07" in text, {*text} & {*"\x1b\x07\x9b\u202e"}) == (True, set())


def test_a_local_store_keeps_one_copy_of_the_weights_and_shares_none_with_the_runs_folder(mlflow):
    ropeway(SMALL)
    (own,), (stored,) = map(
        list, (Path().glob("outputs/*/artifacts"), Path().glob("mlruns/*/*/artifacts"))
    )
    (logged,) = Path().glob("mlruns/*/models/*/artifacts/data/weights.safetensors")
    assert logged.samefile(stored / "weights.safetensors")
    files = [file.relative_to(own) for file in own.rglob("*") if file.is_file()]
    assert len(files) > 10
    assert [name for name in files if (own / name).samefile(stored / name)] == []
