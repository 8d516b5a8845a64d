"""Delivery of journals to MLflow. It is safe to repeat, and safe to kill at any point."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import (
    Dataset,
    DatasetInput,
    LoggedModelOutput,
    Metric,
    Param,
    Run,
    RunTag,
    ViewType,
)
from mlflow.exceptions import MlflowException

from ropeway.conf.uris import sqlite_file
from ropeway.pipelines.tracking.artifacts import Artifacts
from ropeway.pipelines.tracking.client import is_forbidden, reason
from ropeway.pipelines.tracking.journal import FORMAT, Journal, Record
from ropeway.pipelines.tracking.liveness import DIED
from ropeway.pipelines.tracking.relocation import artifact_root, location_of
from ropeway.pipelines.tracking.sqlite import wait_for_lock
from ropeway.pipelines.tracking.stored import (
    ATTEMPT_TAG,
    CHECKPOINTS,
    ID_TAG,
    OWNER_TAG,
    StoredRun,
    paged,
)

_REFUSALS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")
_RECORDS_AT_ONCE = 2000
_PERMANENT_ERRORS = ("ENDPOINT_NOT_FOUND", "INVALID_PARAMETER_VALUE", "NOT_IMPLEMENTED")
_LINKED_METRICS = ("test/", "best/val/")


class _Deleted(Exception):
    """The error for a run that was deleted in MLflow. It takes no records until restored."""


def deliver(client: MlflowClient, journal: Journal, patience: float = 60) -> list[str]:
    """Sends a journal's new records to MLflow, and ends its run if the process has died.

    `patience` is how many seconds to wait for another process that is delivering this journal.
    Returns a sentence about each record that was damaged, or that the store refused for good.
    """
    wait_for_lock(client.tracking_uri, to_write=True)
    with journal.delivery_lock().acquire(timeout=patience):
        if not journal.pending_mark.exists():
            return []
        notes = journal.set_damage_aside()
        if journal.first_record() is None:
            return notes
        alive = journal.is_alive()  # checked before reading, so that a dead run is read to its end
        receipt = journal.receipt()
        records = journal.read(receipt.get("offset", 0))
        has_ended = records[-1][0]["kind"] == "end" if records else receipt.get("ended")
        if not alive and not has_ended:
            journal.append("tags", values={"error": DIED})
            journal.append("end", status="KILLED")
            records = journal.read(receipt.get("offset", 0))
        try:
            if records or receipt.get("uploads"):
                notes += _send_all(client, journal, records, alive)
        except _Deleted as run:
            if not alive:  # `settle` makes the journal pending again if the run is restored
                notes.append(
                    f"{run} was deleted in MLflow. If it is restored, the next command "
                    f"delivers the rest of its records from {journal.folder}."
                )
        if not alive:
            journal.pending_mark.unlink(missing_ok=True)
        return notes


def _send_all(
    client: MlflowClient, journal: Journal, records: list[tuple[Record, int]], alive: bool
) -> list[str]:
    if "run_id" not in journal.receipt():
        start = records[0][0]
        if start.get("attached_to"):
            _attach(client, journal, start)
        else:
            _create_run(client, journal, start)
    leader = journal.receipt().get("leader")  # if set, only artifacts go to that journal's run
    end = records[-1][1] if records else journal.receipt().get("offset", 0)
    try:
        run = _undeleted(client, journal.receipt()["run_id"])
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        journal.write_receipt(offset=end, ended=True, uploads=[])
        return [f"The run of {journal.id} is no longer in the store. Its records stay on disk."]
    if run.owner not in (None, leader or journal.id):
        journal.write_receipt(offset=end, ended=True, uploads=[])
        return [f"{run} was resumed elsewhere, so the later records of {journal.id} are dropped."]
    was_presumed_dead = run.status == "KILLED" and run.tags.get("error") == DIED
    if was_presumed_dead and alive and not leader:  # its heartbeats could not reach the store
        client.update_run(run.id, "RUNNING")
        client.delete_tag(run.id, "error")
    refusals = []
    for batch, offset in _batches(records):
        try:
            if not leader or batch[0]["kind"] == "artifact":
                _send(client, journal, run, batch)
        except MlflowException as error:
            if error.error_code not in _REFUSALS:
                raise
            _undeleted(client, run.id)  # raises if the refusal is due to a deletion
            refusals.append(f"MLflow refused {batch[0]['kind']} of {run}: {error.message}")
        journal.write_receipt(offset=offset, ended=batch[-1]["kind"] == "end")
    waiting = journal.receipt().get("uploads", [])
    while waiting:
        _upload(client, run, journal, waiting.pop(0))
        journal.write_receipt(uploads=waiting)
    return refusals


def _undeleted(client: MlflowClient, run_id: str) -> StoredRun:
    if (run := client.get_run(run_id)).info.lifecycle_stage == "deleted":
        raise _Deleted(StoredRun.of(run))
    return StoredRun.of(run)


def settle(client: MlflowClient, run: StoredRun) -> None:
    """Brings a stored run up to date: delivers its journal, or marks it KILLED if it died.

    It leaves the run as it is if this user may only read it.
    """
    journal, uri = run.journal, client.tracking_uri
    # A copy of a SQLite file names the journals of the original, whose records it must not take.
    is_ours = journal and journal.is_writable() and (journal.is_for(uri) or not sqlite_file(uri))
    try:
        if journal and is_ours:
            if run.status == "RUNNING" and not journal.is_alive():
                journal.pending_mark.touch()  # delivery removed the mark if the run was deleted
            if journal.pending_mark.exists():
                deliver(client, journal)
        if run.status == "RUNNING" and not run.is_alive():
            # Read the run again, as it may have ended normally since it was listed.
            now = StoredRun.of(client.get_run(run.id))
            if now.status == "RUNNING" and not now.is_alive():
                client.set_tag(run.id, "error", DIED)
                client.set_terminated(run.id, "KILLED")
    except (MlflowException, OSError) as error:
        if not (isinstance(error, PermissionError) or is_forbidden(error)):
            raise


def settle_experiment(client: MlflowClient, name: str) -> None:
    """Settles each run of an experiment that is marked RUNNING but whose process is gone."""
    if experiment := client.get_experiment_by_name(name):
        running = f"attributes.status = 'RUNNING' and tags.`{ID_TAG}` LIKE '%'"
        for run in list(paged(client.search_runs, [experiment.experiment_id], running)):
            if not (stored := StoredRun.of(run)).is_alive():
                with suppress(OSError):  # one run's files must not stop the command
                    settle(client, stored)


def _batches(records: list[tuple[Record, int]]) -> Iterator[tuple[list[Record], int]]:
    """Yields records in batches, each with the journal offset that follows it.

    Consecutive metrics records go together, as do tags, since a request costs far more than a
    point.
    """
    batch: list[Record] = []
    for index, (record, offset) in enumerate(records):
        batch.append(record)
        following = records[index + 1][0]["kind"] if index + 1 < len(records) else None
        joins = record["kind"] == following and following in ("metrics", "tags")
        if not joins or len(batch) == _RECORDS_AT_ONCE:
            yield batch, offset
            batch = []


def _send(client: MlflowClient, journal: Journal, run: StoredRun, batch: list[Record]) -> None:
    record, run_id = batch[0], run.id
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
            latest = {key: value for entry in batch for key, value in entry["values"].items()}
            tags = [RunTag(*pair) for pair in latest.items()]
            client.log_batch(run_id, tags=tags, synchronous=True)
        case "dataset":
            source, profile = json.dumps({"uri": record["origin"]}), json.dumps(record["profile"])
            digest = record["sha256"][:32]  # MLflow holds 36 characters
            dataset = Dataset(record["name"], digest, "local", source, profile=profile)
            client.log_inputs(run_id, [DatasetInput(dataset, [])])
        case "artifact" | "model":
            try:
                _upload(client, run, journal, record)
            except Exception:  # the artifact store may fail alone, and must not hold up the rest
                journal.write_receipt(uploads=[*journal.receipt().get("uploads", []), record])
        case "end":
            client.set_terminated(run_id, record["status"], record["time"])


def _upload(client: MlflowClient, run: StoredRun, journal: Journal, record: Record) -> None:
    artifacts, path = Artifacts(client, run.artifact_uri), journal.artifacts / record["name"]
    if record["kind"] == "model":
        return _log_model(client, run.id, journal.id, path)
    try:
        # Checkpoints are large, and a resume reads them from the store alone.
        artifacts.upload(path, record["name"], move=path.parent == journal.artifacts / CHECKPOINTS)
    except FileNotFoundError:
        if path.exists():
            raise
        return None  # a checkpoint that the store has taken, or that a newer one has replaced
    if record["keep"]:  # after the upload, so that the store always holds a checkpoint
        artifacts.keep_newest(record["name"], record["keep"])
    return None


def deliver_pending(
    client: MlflowClient, journals: list[Journal], patience: float
) -> tuple[list[str], list[str]]:
    """Delivers each journal. Returns why records were refused, and why others have to wait."""
    refusals, obstacles = [], []
    for journal in journals:
        try:
            refusals += deliver(client, journal, patience)
        except Exception as error:  # whatever the store does, the records wait for the next try
            obstacles.append(reason(error))
    return refusals, list(dict.fromkeys(obstacles))


def _create_run(client: MlflowClient, journal: Journal, start: Record) -> None:
    if start["format"] > FORMAT:
        raise ValueError(f"{journal.folder} has format {start['format']}. Upgrade Ropeway.")
    experiment = _experiment_id(client, start["experiment"])

    def find(condition: str) -> str | None:
        runs = client.search_runs([experiment], condition, ViewType.ALL)
        return runs[0].info.run_id if runs else None

    # The run may exist already, if its receipt was never written or was lost.
    if (run_id := find(f"tags.`{OWNER_TAG}` LIKE '%{journal.id}'")) is None:
        run_id = find(f"tags.`{ID_TAG}` = '{journal.id}'")
    if run_id is None:
        tags = start["tags"] | start["whereabouts"]
        tags |= {ID_TAG: journal.id, OWNER_TAG: str(journal.folder)}
        if start["parent"] and (parent := find(f"tags.`{ID_TAG}` = '{start['parent']}'")):
            tags["mlflow.parentRunId"] = parent
        run_id = client.create_run(experiment, start["time"], tags, start["name"]).info.run_id
    journal.write_receipt(run_id=run_id, experiment_id=experiment)


def _attach(client: MlflowClient, journal: Journal, start: Record) -> None:
    """Points the receipt of another host's journal at the leader's run."""
    key, found = f"{ATTEMPT_TAG}{start['attached_to']}", None
    if experiment := client.get_experiment_by_name(start["experiment"]):
        condition = f"tags.`{key}` LIKE '%'"
        found = client.search_runs([experiment.experiment_id], condition, ViewType.ALL)
    if not found:
        raise LookupError(f"host 0 has not yet delivered the run to which {journal.id} belongs")
    journal.write_receipt(run_id=found[0].info.run_id, leader=found[0].data.tags[key])


def _experiment_id(client: MlflowClient, name: str) -> str:
    """Returns the id of the active experiment with this name, and creates it if need be."""
    found = client.get_experiment_by_name(name)
    if found and found.lifecycle_stage == "active":
        return found.experiment_id
    if found:
        # A deleted experiment still blocks its name, and must be restored to be renamed.
        client.restore_experiment(found.experiment_id)
        client.rename_experiment(found.experiment_id, f"{name} (deleted, {found.experiment_id})")
        client.delete_experiment(found.experiment_id)
    file = sqlite_file(client.tracking_uri)
    location = location_of(artifact_root(file) / secrets.token_hex(4)) if file else None
    kind = {"mlflow.experimentKind": "custom_model_development"}  # as opposed to LLM tracing
    try:
        return client.create_experiment(name, location, kind)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return _experiment_id(client, name)  # another process was faster


def _log_model(client: MlflowClient, run_id: str, journal_id: str, folder: Path) -> None:
    """Logs a finished model folder, once for each journal.

    If the store refuses the model for good, as an MLflow 2 server does, a tag on the run says why.
    """
    try:
        _create_logged_model(client, client.get_run(run_id), journal_id, folder)
    except MlflowException as error:
        if error.error_code not in _PERMANENT_ERRORS and not is_forbidden(error):
            raise
        client.set_tag(run_id, "logged_model.error", reason(error))


def _create_logged_model(
    client: MlflowClient, mlflow_run: Run, journal_id: str, folder: Path
) -> None:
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
    inputs = mlflow_run.inputs.dataset_inputs if mlflow_run.inputs else []
    dataset = inputs[0].dataset if inputs else None
    link = {"dataset_name": dataset.name, "dataset_digest": dataset.digest} if dataset else {}
    # Each point keeps its timestamp, or the run would get a duplicate of it.
    last = [
        max(client.get_metric_history(run.id, key), key=lambda point: point.step)
        for key in run.metrics
        if key.startswith(_LINKED_METRICS)
    ]
    points = [Metric(x.key, x.value, x.timestamp, x.step, model.model_id, **link) for x in last]
    client.log_batch(run.id, metrics=points, synchronous=True)
    outputs = mlflow_run.outputs.model_outputs if mlflow_run.outputs else []
    if model.model_id not in [x.model_id for x in outputs]:
        step = int(run.tags["weights.step"])
        client.log_outputs(run.id, [LoggedModelOutput(model.model_id, step)])
    client.finalize_logged_model(model.model_id, "READY")
