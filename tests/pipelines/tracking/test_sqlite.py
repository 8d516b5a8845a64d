"""Reading a SQLite store directly gives what MLflow's own client does."""

import math

import pytest

from ropeway.pipelines.tracking.store import Store
from tests.support.driving import TINY, job, ropeway

QUESTIONS = [
    (),
    ("tags.kind = 'a'",),
    ("tags.`dotted.key` LIKE '%'", "attributes.status = 'FINISHED'"),
    ("tags.kind LIKE 'A%'",),
    ("attributes.run_name = 'run1'",),
    ("attributes.run_id LIKE '%'",),
]


@pytest.fixture
def stores(mlflow):
    """One that reads directly, and one that asks MLflow."""
    own, other, deleted = map(mlflow.create_experiment, ("ropeway", "other", "deleted"))
    for number, experiment in enumerate([own] * 5 + [other, deleted]):
        tags = {"kind": "aA"[number % 2]} | ({"dotted.key": "é'"} if number > 1 else {})
        run_id = mlflow.create_run(
            experiment, 1500 * (number // 2), tags, f"run{number}"
        ).info.run_id
        mlflow.log_param(run_id, "lr", number)
        for step, value in (2, 0.5), (0, math.inf), (1, math.nan):
            mlflow.log_metric(run_id, "loss", value, step=step)
        mlflow.log_metric(run_id, "nan", math.nan)
        mlflow.log_text(run_id, "text", f"notes/{number}.txt")
        mlflow.set_terminated(run_id, "FAILED" if number == 3 else "FINISHED")
        if number == 4:
            mlflow.delete_run(run_id)
    mlflow.delete_experiment(deleted)
    direct, usual = (Store(job().config.tracking) for _ in range(2))
    usual.connect()
    yield direct, usual
    assert (bool(direct._reader()), usual._reader()) == (True, None)


def facts(store, run):
    """As text, in which a NaN equals itself."""
    fields = {k: sorted(x.items()) if isinstance(x, dict) else x for k, x in vars(run).items()}
    (name,) = store.artifact_names(run, "notes")
    files = name, store.text(run, name), store.artifact_names(run, "absent")
    return repr((fields, store.history(run, ["loss", "absent"]), files))


def test_runs_histories_and_files_are_the_same(stores):
    for conditions in QUESTIONS:
        for everywhere in False, True:
            ours, theirs = (
                [facts(store, run) for run in store.runs(*conditions, everywhere=everywhere)]
                for store in stores
            )
            assert ours == theirs != []


@pytest.mark.slow
def test_runs_and_compare_do_not_import_mlflow(mlflow):
    ropeway(f"-m {TINY} dataset.test_size=8 model=mlp train.steps=1 seed=0,1")
    for command in "runs", "compare":
        output = ropeway(command, env={"PYTHONPROFILEIMPORTTIME": "1"}, fresh=True)
        imported = {line.rpartition("|")[2].strip() for line in output.stderr.splitlines()}
        assert imported & {"hydra", "mlflow", "jax", "scipy.stats"} == {"hydra"}
