import re

import pytest

from ropeway.errors import UserError
from ropeway.pipelines.tracking.delivery import deliver
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.names import run_name
from ropeway.pipelines.tracking.run import RunSpec, start_run
from ropeway.pipelines.tracking.shards import grouped, is_complete, shard_file_name
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import ATTEMPT_TAG
from tests.driving import job, runs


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
