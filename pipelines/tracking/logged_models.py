"""A run's model as one of MLflow 3's logged models, with its metrics and its dataset."""

import re
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric
from mlflow.exceptions import MlflowException

from ropeway.pipelines.tracking.artifacts import Artifacts
from ropeway.pipelines.tracking.client import is_forbidden, reason
from ropeway.pipelines.tracking.stored import OWNER_TAG, StoredRun

_PERMANENT_ERRORS = ("ENDPOINT_NOT_FOUND", "INVALID_PARAMETER_VALUE", "NOT_IMPLEMENTED")
_LINKED_METRICS = ("test/", "best/val/")


def log_model(client: MlflowClient, run_id: str, journal_id: str, folder: Path) -> None:
    """Logs a finished model folder, once for each journal.

    If the store refuses the model for good, as an MLflow 2 server does, a tag on the run says why.
    """
    try:
        _log(client, client.get_run(run_id), journal_id, folder)
    except MlflowException as error:
        if error.error_code not in _PERMANENT_ERRORS and not is_forbidden(error):
            raise
        client.set_tag(run_id, "logged_model.error", reason(error))


def _log(client: MlflowClient, mlflow_run: Any, journal_id: str, folder: Path) -> None:
    run = StoredRun.of(mlflow_run)
    found = client.search_logged_models([run.experiment_id], f"tags.`{OWNER_TAG}` = '{journal_id}'")
    tags = {OWNER_TAG: journal_id} | {
        f"weights.{k}": x for k, x in run.tags_under("weights.").items()
    }
    params = {key: x for key, x in run.params.items() if not key.startswith("tracking")}
    name = re.sub(r"[^\w-]", "_", run.name)  # MLflow allows no dot
    model = (
        found[0]
        if found
        else client.create_logged_model(run.experiment_id, name, run.id, tags, params)
    )
    if model.status == "READY":  # a delivery was killed before its receipt
        return
    of_run = Artifacts(client, run.artifact_uri)
    Artifacts(client, model.artifact_location).upload(folder, "", run=of_run)
    dataset = next((x.dataset for x in mlflow_run.inputs.dataset_inputs), None)
    link = {"dataset_name": dataset.name, "dataset_digest": dataset.digest} if dataset else {}
    # Each point keeps its timestamp, or the run would get a duplicate of it.
    last = [
        max(client.get_metric_history(run.id, key), key=lambda point: point.step)
        for key in run.metrics
        if key.startswith(_LINKED_METRICS)
    ]
    points = [Metric(x.key, x.value, x.timestamp, x.step, model.model_id, **link) for x in last]
    client.log_batch(run.id, metrics=points, synchronous=True)
    if model.model_id not in [x.model_id for x in mlflow_run.outputs.model_outputs]:
        step = int(run.tags["weights.step"])
        client.log_outputs(run.id, [LoggedModelOutput(model.model_id, step)])
    client.finalize_logged_model(model.model_id, "READY")
