"""Putting a journal's records into MLflow. Doing it twice, or being killed in it, does no harm."""

import json
import secrets
from collections.abc import Iterator
from pathlib import PurePosixPath

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from ropeway.conf.uris import sqlite_file
from ropeway.pipelines.tracking.client import artifact_root
from ropeway.pipelines.tracking.journal import FORMAT, Journal, Record

ID_TAG = "ropeway.id"
_REFUSALS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")
_METRIC_RECORDS_AT_ONCE = 2000


def deliver(client: MlflowClient, journal: Journal) -> list[str]:
    """Send what is new. Returns the reasons for any records that the store refused for good."""
    if not journal.pending_mark.exists():
        return []
    alive = journal.is_alive()  # asked first: a run that is dead now has written all it will
    receipt = journal.receipt()
    records = journal.read(receipt.get("offset", 0))
    ended = records[-1][0]["kind"] == "end" if records else receipt.get("ended", False)
    if not alive and not ended:
        journal.append("tags", values={"error": "The process died without a word."})
        journal.append("end", status="KILLED")
        records = journal.read(receipt.get("offset", 0))
    refusals = []
    for batch, offset in _batches(records):
        if batch[0]["kind"] == "start":
            _create_run(client, journal, batch[0])
        else:
            try:
                _send(client, journal, batch)
            except MlflowException as error:
                if error.error_code not in _REFUSALS:
                    raise
                refusals.append(
                    f"MLflow refused {batch[0]['kind']} of {journal.id}: {error.message}"
                )
        journal.write_receipt(offset=offset, ended=batch[-1]["kind"] == "end")
    if not alive:
        journal.pending_mark.unlink(missing_ok=True)
    return refusals


def _batches(records: list[tuple[Record, int]]) -> Iterator[tuple[list[Record], int]]:
    """Runs of metric records together, as a call costs far more than a point; the others alone."""
    batch: list[Record] = []
    for index, (record, offset) in enumerate(records):
        batch.append(record)
        following = records[index + 1][0]["kind"] if index + 1 < len(records) else None
        if not record["kind"] == following == "metrics" or len(batch) == _METRIC_RECORDS_AT_ONCE:
            yield batch, offset
            batch = []


def _send(client: MlflowClient, journal: Journal, batch: list[Record]) -> None:
    run_id, record = journal.receipt()["run_id"], batch[0]
    match record["kind"]:
        case "metrics":
            # MLflow drops a point that it has already, as long as the timestamp is the same.
            points = [
                Metric(name, value, entry["time"], entry["step"])
                for entry in batch
                for name, value in entry["values"].items()
            ]
            client.log_batch(run_id, metrics=points, synchronous=True)
        case "params":
            params = [Param(*pair) for pair in record["values"].items()]
            client.log_batch(run_id, params=params, synchronous=True)
        case "tags":
            tags = [RunTag(*pair) for pair in record["values"].items()]
            client.log_batch(run_id, tags=tags, synchronous=True)
        case "dataset":
            source, profile = json.dumps({"uri": record["origin"]}), json.dumps(record["profile"])
            digest = record["sha256"][:32]  # MLflow holds 36 characters
            dataset = Dataset(record["name"], digest, "local", source, profile=profile)
            client.log_inputs(run_id, [DatasetInput(dataset, [])])
        case "artifact":
            folder = PurePosixPath(record["name"]).parent
            path = str(journal.artifacts / record["name"])
            client.log_artifact(run_id, path, str(folder) if folder.name else None)
        case "end":
            client.set_terminated(run_id, record["status"], record["time"])


def _create_run(client: MlflowClient, journal: Journal, start: Record) -> None:
    if start["format"] > FORMAT:
        raise ValueError(f"{journal.folder} has format {start['format']}. Upgrade Ropeway.")
    experiment = _experiment_id(client, start["experiment"])

    def find(own_id: str) -> str | None:
        runs = client.search_runs([experiment], f"tags.`{ID_TAG}` = '{own_id}'", ViewType.ALL)
        return runs[0].info.run_id if runs else None

    # An earlier attempt may have made the run and died before it wrote the receipt.
    if (run_id := find(journal.id)) is None:
        tags = {ID_TAG: journal.id, "mlflow.user": start["user"]}
        if start["parent"] and (parent := find(start["parent"])):
            tags["mlflow.parentRunId"] = parent
        run_id = client.create_run(experiment, start["time"], tags, start["name"]).info.run_id
    journal.write_receipt(run_id=run_id, experiment_id=experiment)


def _experiment_id(client: MlflowClient, name: str) -> str:
    found = client.get_experiment_by_name(name)
    if found and found.lifecycle_stage == "active":
        return found.experiment_id
    if found:
        # A deleted experiment keeps its name from being used again, and only a live one renames.
        client.restore_experiment(found.experiment_id)
        client.rename_experiment(found.experiment_id, f"{name} (deleted, {found.experiment_id})")
        client.delete_experiment(found.experiment_id)
    file = sqlite_file(client.tracking_uri)
    location = str(artifact_root(file) / secrets.token_hex(4)) if file else None
    kind = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on LLM traces
    try:
        return client.create_experiment(name, location, kind)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return _experiment_id(client, name)  # another process was faster
