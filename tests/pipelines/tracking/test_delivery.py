import http.server
import json
import re
import threading
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from ropeway.errors import RunFailed, UserError
from ropeway.pipelines.cli import clean, sync
from ropeway.pipelines.tracking.delivery import deliver
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec, run_name, start_run
from ropeway.pipelines.tracking.shards import grouped, is_complete, shard_file_name
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import ATTEMPT_TAG
from tests.support.driving import composer, job, runs


def started(name="run"):
    tracking = job().config.tracking
    return start_run(tracking, RunSpec(Journal.new(tracking.dir), name))


def test_delivering_twice_changes_nothing(mlflow):
    with started() as run:
        run.params({"a": 1})
        for step in range(1500):
            run.metrics({"loss": step / 2}, step)
    deliver(mlflow, run.journal)
    (run.journal.folder / "receipt.json").unlink()  # as if killed before any receipt
    run.journal.pending_mark.touch()
    assert deliver(mlflow, run.journal) == []
    (stored,) = runs(mlflow)
    history = mlflow.get_metric_history(stored.info.run_id, "loss")
    assert sorted((point.step, point.value) for point in history) == [
        (n, n / 2) for n in range(1500)
    ]
    assert (stored.info.status, Journal.pending(run.journal.folder.parent)) == ("FINISHED", [])


def test_shards_reach_the_first_hosts_run_and_only_whole_checkpoints_displace_older_ones(mlflow):
    def store(run, step, own):
        with run.artifact(shard_file_name(f"checkpoints/{step}.zip", "a1", own, 4), keep=1) as file:
            file.write_text("shards")
        deliver(mlflow, run.journal)
        (stored,) = runs(mlflow)
        names = [x.path for x in mlflow.list_artifacts(stored.info.run_id, "checkpoints")]
        return [(files[0][12], is_complete(files)) for files in grouped(names)]

    tracking = job().config.tracking
    spec = RunSpec(Journal.new(tracking.dir), "second", attached_to="a1")
    with started() as first:
        with start_run(tracking, spec) as second:
            with pytest.raises(LookupError, match="host 0 has not yet delivered"):
                deliver(mlflow, second.journal)
            first.tags({f"{ATTEMPT_TAG}a1": first.journal.id})
            assert store(first, 1, range(3)) == [("1", False)]
            assert store(second, 1, range(3, 4)) == [("1", True)]
            assert store(first, 2, range(3)) == [("1", True), ("2", False)]
            assert store(first, 3, range(3)) == [("1", True), ("2", False), ("3", False)]
            assert store(second, 3, range(3, 4)) == [("3", True)]
        deliver(mlflow, second.journal)
        assert (runs(mlflow)[0].info.status, runs(mlflow)[0].info.run_name) == ("RUNNING", "run")


def test_a_live_run_is_delivered_in_parts(mlflow):
    with started() as run:
        run.metrics({"loss": 1})
        deliver(mlflow, run.journal)
        assert (runs(mlflow)[0].info.status, runs(mlflow)[0].data.metrics) == (
            "RUNNING",
            {"loss": 1},
        )
    deliver(mlflow, run.journal)
    assert runs(mlflow)[0].info.status == "FINISHED"


def test_a_record_cut_off_by_a_crash_loses_only_itself(mlflow):
    with started() as run:
        with (run.journal.folder / "journal.jsonl").open("a") as file:
            file.write('\n{"kind": "metrics", "values": {"lost": 1}')
        run.metrics({"kept": 2})
    deliver(mlflow, run.journal)
    assert runs(mlflow)[0].data.metrics == {"kept": 2}


def test_what_mlflow_would_reject_loses_nothing_else(mlflow):
    with started() as run:
        run.metrics({"f1/[a] (b)=c%": 1, "../x//y": 2, "long" * 99: 3, "fine": 4})
        run.params({"big": "x" * 9999, "uri": "postgresql://me:secret@host/db", "once": 1})
        run.params({"once": 2})
    (refusal,) = deliver(mlflow, run.journal)
    (stored,) = runs(mlflow)
    assert "once" in refusal
    assert (stored.info.status, sorted(stored.data.metrics.values())) == ("FINISHED", [1, 2, 3, 4])
    assert stored.data.params["uri"] == "postgresql://host/db"


def test_a_deleted_experiments_name_can_be_used_again(mlflow):
    mlflow.delete_experiment(mlflow.create_experiment("ropeway"))
    with started() as run:
        pass
    deliver(mlflow, run.journal)
    assert len(runs(mlflow)) == 1


def test_a_run_is_found_by_id_prefix_name_or_latest(mlflow):
    for name in "first", "twin", "twin":
        with started(name) as run:
            run.tags({"weights.step": 1} if name == "first" else {})
        deliver(mlflow, run.journal)
    ids = [run.info.run_id for run in runs(mlflow)]
    store = Store(job().config.tracking)
    assert {store.find(reference).id for reference in (ids[0], ids[0][:7], "first")} == {ids[0]}
    assert store.find("latest").id == ids[2]
    assert store.find("latest", lambda run: "weights.step" in run.tags).id == ids[0]
    with pytest.raises(UserError, match=r"You have no sweep in tracking\.experiment=ropeway"):
        store.find("latest", lambda run: False, "sweep")
    with pytest.raises(UserError, match=f"fits several runs: .*{ids[1][:8]}"):
        store.find("twin")
    with pytest.raises(UserError, match=r"No run .* The newest are .*first"):
        store.find("x' or 'a'='a")


def test_names_show_what_was_overridden_and_are_safe():
    overrides = ["model=mlp", "optimizer.lr=0.1", "dataset.path='/a/my dätä/'", "tracking.uri=x"]
    assert run_name(["mlp"], overrides, {"model": "mlp"}, "00ab12") == "mlp-lr_0.1-path_my_d_t-ab12"
    assert re.fullmatch(r"[\w.-]{1,110}", run_name([], [f"a={'[é]' * 200}"], {}, "ab12"), re.ASCII)


def test_an_artifact_that_cannot_be_uploaded_holds_up_nothing_else(mlflow, tmp_path):
    (tmp_path / "mlruns").touch()
    with started() as run:
        run.text("note.txt", "kept")
        run.metrics({"loss": 1})
    with pytest.raises(OSError, match="mlruns"):
        deliver(mlflow, run.journal)
    (stored,) = runs(mlflow)
    assert (stored.info.status, stored.data.metrics) == ("FINISHED", {"loss": 1})
    (tmp_path / "mlruns").unlink()
    deliver(mlflow, run.journal)
    assert [file.path for file in mlflow.list_artifacts(stored.info.run_id)] == ["note.txt"]


def stored_files(pattern="*"):
    return [file for file in Path("mlruns").rglob(pattern) if file.is_file()]


def log_a_model(run):
    """Logs weights, and a served model that links to them, as a training run does."""
    run.tags({"weights.step": 1})
    with run.artifact("weights.safetensors") as weights:
        weights.write_text("trained")
    with run.artifact("model") as folder:
        (folder / "data").mkdir(parents=True)
        (folder / "data" / weights.name).hardlink_to(weights)
        (folder / "MLmodel").write_text("flavors: {}")
    run.model("model")


def test_editing_a_runs_folder_changes_nothing_in_a_store_that_holds_each_file_once(mlflow):
    with started() as run:
        log_a_model(run)
    deliver(mlflow, run.journal)
    before = {file: file.read_text() for file in stored_files()}
    for file in filter(Path.is_file, run.journal.artifacts.rglob("*")):
        file.write_text("edited")
    assert {file: file.read_text() for file in stored_files()} == before
    assert sorted(before.values()) == ["flavors: {}"] * 2 + ["trained"] * 3
    assert len({file.stat().st_ino for file in before}) == 2


def test_a_local_store_takes_the_checkpoints_out_of_the_runs_folder(mlflow):
    with started() as run:
        for step in "123":
            with run.artifact(f"checkpoints/{step}.zip", keep=2) as file:
                file.write_text(step)
            deliver(mlflow, run.journal)
            assert not file.exists()
    (run.journal.folder / "receipt.json").unlink()  # as if killed before any receipt
    deliver(mlflow, run.journal)
    assert sorted(file.read_text() for file in stored_files()) == ["2", "3"]


class ArtifactServer(http.server.BaseHTTPRequestHandler):
    """Takes `server.seconds` to pass each file on, and cannot delete."""

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.uploads.append(self.path.partition("/mlflow-artifacts/artifacts/")[2])
        time.sleep(self.server.seconds)
        self.answer(200)

    def do_GET(self):
        folder = Path(parse_qs(urlsplit(self.path).query).get("path", [""])[0])
        names = {x.name for x in map(Path, self.server.uploads) if x.parent == folder}
        self.answer(200, files=[{"path": x, "is_dir": False, "file_size": 1} for x in names])

    def do_DELETE(self):
        self.answer(501, error_code="INTERNAL_ERROR", message="Not implemented yet")

    def answer(self, code, **content):
        body = json.dumps(content).encode()
        self.wfile.write(b"HTTP/1.0 %d \r\nContent-Length: %d\r\n\r\n%s" % (code, len(body), body))


@pytest.fixture
def server(mlflow, monkeypatch):
    """The server that holds the artifacts of the working folder's store."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "")  # so that it is restored afterwards
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ArtifactServer) as server:
        server.uploads, server.seconds = [], 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts/all"
        mlflow.create_experiment("ropeway", url)
        yield server
        server.shutdown()


def test_sync_waits_for_a_slow_server_and_sends_the_file_once(server):
    server.seconds = 1.5
    with started() as run:
        run.text("note.txt", "small")
    sync.main(composer(), ["tracking.wait=1"])
    assert (len(server.uploads), run.journal.pending_mark.exists()) == (1, False)


def test_any_command_gives_a_server_more_time_for_a_larger_file(server):
    server.seconds = 1.5
    with started() as run:
        run.text("large.txt", "large " * 10**6)
    assert Store(job("tracking.wait=1").config.tracking).bring_up_to_date() == []
    assert len(server.uploads) == 1


def test_a_logged_model_that_is_complete_is_not_uploaded_again(server, mlflow):
    with started() as run:
        log_a_model(run)
    for _ in range(2):
        run.journal.pending_mark.touch()
        run.journal.write_receipt(offset=0)
        deliver(mlflow, run.journal)
    assert sum("/models/" in x and x.endswith(".safetensors") for x in server.uploads) == 1


def test_a_store_that_cannot_delete_gets_each_checkpoint_once_and_holds_nothing_up(
    server, mlflow, monkeypatch
):
    with started() as run:
        run.tags({"resumable": "true"})
        for step in "123":
            with run.artifact(f"checkpoints/{step}.zip", keep=1) as file:
                file.write_text(step)
            deliver(mlflow, run.journal)
    deliver(mlflow, run.journal)
    assert (len(server.uploads), run.journal.pending_mark.exists()) == (3, False)

    monkeypatch.setenv("ROPEWAY_CACHE", "cache")
    (entry := Path("cache/text", 24 * "0", "tokens.bin")).parent.mkdir(parents=True)
    entry.touch()
    with pytest.raises(RunFailed, match=r"does not delete the checkpoints of run .* 1 of the 2"):
        clean.main(composer(), [], ["checkpoints", "caches"], yes=True)
    assert not entry.exists()
