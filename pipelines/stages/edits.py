"""Refuses to use a stored run with code that has been edited so that it computes something else."""

import inspect
import os
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import jax

from ropeway.conf.build import locate
from ropeway.errors import UserError
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.fingerprint import SHIPPED
from ropeway.pipelines.identity import digest
from ropeway.pipelines.migrations import runs as migrations
from ropeway.pipelines.serving import package, replay
from ropeway.pipelines.tracking import code, source
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.probe import Prober
from ropeway.ranges import Precision

STEP_TAG = "code.step"  # see `Assembly.step_fingerprint`
_ON_THE_HOST = ("scores", "tabulate", "decoded", "metric_arguments")  # a task's, outside the probe


class Edited(UserError):
    """The error for code that no longer computes what it did for a stored run."""


def require_same_results(
    trained: Trained, store: Store, run: StoredRun | None, *, of_task: bool = True
) -> None:
    """Refuses a trained model unless today's code computes with it what it did when it was saved.

    The evidence is its probe or, without one, its served program. Without `of_task`, a probe is
    checked only for the model's own outputs.
    """
    try:
        cause = _difference(trained, store, run, of_task)
    except Exception as error:  # whatever the edit has broken
        cause = f"it now fails with: {str(error).strip().rstrip('.') or type(error).__name__}"
    if cause:
        files = (run and _edited_files(store, run)) or _defining_files(trained)
        raise _refusal(trained.origin, files, cause, store, run)
    if run and of_task and not trained.blueprint.task.target.startswith("ropeway."):
        _require_same_code(_ON_THE_HOST, "its task may give other results", store, run)


def require_same_evaluation(assembly: Assembly, store: Store, run: StoredRun) -> None:
    """Refuses to score a run's model if an edit has changed its metrics, or the data it reads."""
    experiment = assembly.experiment
    metrics = [x.target.rpartition(".")[2] for x in experiment.metrics.values()]
    _require_same_code(metrics, "its metrics may give other scores", store, run)
    reader = experiment.dataset.target
    is_its_own = reader == run.params.get("dataset._target_") and not reader.startswith("ropeway.")
    has_changed = is_its_own and assembly.data.source.sha256 != run.tags.get("data.sha256")
    if has_changed and (files := _edited_files(store, run, [reader.rpartition(".")[2]])):
        raise _refusal(str(run), files, "its dataset gives other data", store, run)


def _require_same_code(names: Collection[str], cause: str, store: Store, run: StoredRun) -> None:
    """Refuses an edit to the code that these names lead to. Without a copy, it cannot be told."""
    if names and (files := _edited_files(store, run, names)) and _copy_of(store, run):
        raise _refusal(str(run), files, cause, store, run)


def require_same_step(assembly: Assembly, store: Store, run: StoredRun) -> None:
    """Refuses to resume a run if the user's files have changed, and its training step with them."""
    if not (files := _edited_files(store, run)):
        return
    if assembly.step_fingerprint not in (run.tags.get(STEP_TAG), SHIPPED):
        is_comparable = run.tags.get(code.OWN_TAG) == digest(code.own_code())
        cause = "it trains differently" if is_comparable else "it may train differently"
        raise _refusal(str(run), files, cause, store, run)


def served_program(store: Store, run: StoredRun) -> jax.export.Exported | None:
    """Returns the program of a run's served model, or None if it has none that this JAX reads."""
    if package.PROGRAM_FILE in store.artifact_names(run, package.DATA_FOLDER):
        with store.artifact(run, package.PROGRAM_FILE) as file, suppress(Exception):
            return jax.export.deserialize(bytearray(file.read_bytes()))
    return None


def _difference(trained: Trained, store: Store, run: StoredRun | None, of_task: bool) -> str | None:
    """Returns a phrase for how today's code differs from the model's own, or None."""
    blueprint = trained.blueprint
    if probe := trained.probe:
        network, weights = trained.built("fp32")
        kind = probe.difference(Prober(blueprint, network), weights, of_task=of_task)
        return kind and f"it gives other {kind}"
    is_shipped = all(x.target.startswith("ropeway.") for x in (blueprint.model, blueprint.task))
    if run is None or is_shipped:
        return None
    is_edited = bool(_edited_files(store, run))
    if code.users_modules(run.tags) and not is_edited:
        return None
    if (program := served_program(store, run)) is None:
        return "the run holds nothing to check it against" if is_edited else None
    precision: Precision = run.params["train.precision"]  # type: ignore[assignment]
    is_same = replay.still_computed(program, trained, precision)
    return None if is_same else "it gives other predictions"


def _edited_files(store: Store, run: StoredRun, names: Collection[str] | None = None) -> list[str]:
    """Returns the user's files that have changed since a run.

    If the run kept a copy, comments do not count, and with `names` only the code that they use.
    """
    files = code.edited_files(migrations.module_tags(run.tags, partial(store.text, run)))
    if not (files and (copy := _copy_of(store, run))):
        return files
    with store.artifact(run, copy) as file:
        return source.changed_since_copy(file, files, names)


def _copy_of(store: Store, run: StoredRun) -> str | None:
    """Returns the artifact with the code that a run last started with, if it kept one."""
    name = f"resume_{run.resumes}/{code.COPY_FILE}" if run.resumes else code.COPY_FILE
    return name if name in store.artifact_names(run, name.rpartition("/")[0]) else None


def _defining_files(trained: Trained) -> list[str]:
    """Returns the files of the model's class and of an own task's, or else their names."""
    model, task = trained.blueprint.model, trained.blueprint.task
    files = []
    for component in [model] if task.target.startswith("ropeway.") else [model, task]:
        try:
            files.append(os.path.relpath(inspect.getfile(locate(component, "model"))))
        except (UserError, TypeError):
            files.append(component.target)
    return [*dict.fromkeys(files), "or something that it reads"]


def _refusal(
    origin: str, files: list[str], cause: str, store: Store, run: StoredRun | None
) -> Edited:
    way_back = "Put the original back"
    if run and (copy := _copy_of(store, run)):
        place = run.local_artifacts / copy if run.local_artifacts else f"the run's artifact {copy}"
        way_back = f"Keep your version under another name, and unzip the original from {place}"
    elif run and (commit := run.tags.get("mlflow.source.git.commit")):
        way_back += f" (the run began at git commit {commit[:12]})"
    return Edited(
        f"The code of {origin} has changed ({', '.join(files)}), and {cause}. {way_back}. "
        "To use the code as it is now, add tracking.trust=edits."
    )
