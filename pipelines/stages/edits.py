"""Refuses to use a stored run with code that has been edited so that it computes something else."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import numpy as np

from ropeway.conf.build import locate
from ropeway.conf.credentials import require_restored
from ropeway.conf.nested import is_users_target
from ropeway.conf.schema import Component
from ropeway.devices.agreement import TOLERANCES
from ropeway.errors import UserError
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.fingerprint import SHIPPED, step_fingerprint
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.migrations import runs as migrations
from ropeway.pipelines.serving import package, replay
from ropeway.pipelines.system.hashes import digest
from ropeway.pipelines.tracking.provenance import code, dependencies, source
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.probe import Prober
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Weights
from ropeway.ranges import Precision

STEP_TAG = "code.step"  # see `step_fingerprint`
_SCORE_TOLERANCE = 1e-3  # on another machine, rounding may flip a few of many predictions
_ON_THE_HOST = ("scores", "refined", "tabulate", "decoded", "metric_arguments")  # outside the probe


class Edited(UserError):
    """The error for code that no longer computes what it did for a stored run."""


def require_same_results(
    trained: Trained, store: Store, run: StoredRun | None, *, of_task: bool = True
) -> None:
    """Refuses a trained model unless today's code computes with it what it did when it was saved.

    The evidence is its probe or, without one, its served program. Without `of_task`, a probe is
    checked only for the model's own outputs.
    """
    for key, part in ("model", trained.blueprint.model), ("task", trained.blueprint.task):
        for name, value in part.options.items():
            require_restored(f"{key}.{name}", value)
    try:
        with jax.core.eval_context():  # a model's constructor, which is traced, may load a teacher
            cause = _difference(trained, store, run, of_task)
    except Exception as error:  # whatever the edit has broken
        cause = f"it now fails with: {str(error).strip().rstrip('.') or type(error).__name__}"
    if cause:
        files = run and [*_edited_files(store, run), *_changed_reads(store, run)]
        files = files or [*_defining_files(trained.blueprint), "or something that it reads"]
        raise _refusal(trained.origin, files, cause, store, run)
    if run and of_task and _is_users(trained.blueprint.task):
        _require_same_code(_ON_THE_HOST, "its task may give other results", store, run)


def require_same_evaluation(assembly: Assembly, store: Store, run: StoredRun) -> None:
    """Refuses to score a run's model if an edit has changed its metrics, or the data it reads."""
    names = [
        _name(x) for x in (assembly.experiment.objective, *assembly.experiment.metrics.values())
    ]
    _require_same_code(names, "its metrics may give other scores", store, run)
    require_same_reader(assembly, store, run)


def require_same_reader(assembly: Assembly, store: Store, run: StoredRun) -> None:
    """Refuses data that differs from a run's if the function that reads it has been edited."""
    reader = assembly.experiment.dataset
    is_its_own = reader.target == run.params.get("dataset._target_") and _is_users(reader)
    has_changed = is_its_own and assembly.data.source.sha256 != run.tags.get("data.sha256")
    if has_changed and (files := _edited_files(store, run, [_name(reader)])):
        raise _refusal(str(run), files, "its dataset gives other data", store, run)


def require_same_task(
    trained: Trained, network: Network, weights: Weights, metric: str, store: Store, run: StoredRun
) -> None:
    """Refuses a model's own task if it now gives another `metric` for the network's outputs."""
    if trained.probe and _is_users(trained.blueprint.task):
        probe = trained.probe.of_task(with_loss=metric == "loss")
        precision: Precision = run.params["train.precision"]  # type: ignore[assignment]
        if kind := probe.difference(Prober(trained.blueprint, network), weights, precision):
            files = _edited_files(store, run) or _defining_files(trained.blueprint)
            raise _refusal(str(run), files, f"its task gives other {kind}", store, run)


def require_same_scores(
    assembly: Assembly, score: Callable[[Split], Mapping[str, float]], store: Store, run: StoredRun
) -> None:
    """Checks the user's task and metrics of a run that has no probe, against its stored scores."""
    trained, experiment, data = assembly.trained, assembly.experiment, assembly.data
    assert trained
    scoring = trained.blueprint.task, experiment.objective, *experiment.metrics.values()
    if trained.probe or "edits" in store.tracking.trust or not any(map(_is_users, scoring)):
        return
    files = _edited_files(store, run)
    if files and trained.seen and trained.seen.is_of(data) and (data.test or data.val):
        split, prefix = (data.test, "test/") if data.test else (data.val, "best/val/")
        tolerance = max(TOLERANCES[experiment.train.precision], _SCORE_TOLERANCE)
        pairs = ((x, run.metrics.get(prefix + name, x)) for name, x in score(split).items())
        if not all(np.isclose(*pair, tolerance, 1e-6, equal_nan=True) for pair in pairs):
            raise _refusal(str(run), files, "it gives other scores", store, run)
        return
    only_the_models = {_file_of(trained.blueprint.model)} - {*map(_file_of, scoring)}
    if files := [file for file in files if file not in only_the_models]:
        raise _refusal(str(run), files, "its scores cannot be checked on other data", store, run)


def _require_same_code(names: Collection[str], cause: str, store: Store, run: StoredRun) -> None:
    """Refuses an edit to the code that these names lead to. Without a copy, it cannot be told."""
    if names and (files := _edited_files(store, run, names)) and _copy_of(store, run):
        raise _refusal(str(run), files, cause, store, run)


def require_same_step(assembly: Assembly, store: Store, run: StoredRun) -> None:
    """Refuses to resume a run if the user's code, or what it reads, has changed its step."""
    is_comparable = run.tags.get(code.OWN_TAG) == digest(code.own_code())
    files = [*_edited_files(store, run), *_changed_reads(store, run, if_in_doubt=is_comparable)]
    if files and step_fingerprint(assembly) not in (run.tags.get(STEP_TAG), SHIPPED):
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
        probe = probe if of_task else probe.of_model()
        kind = probe.difference(Prober(blueprint, network), weights)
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


def _changed_reads(store: Store, run: StoredRun, *, if_in_doubt: bool = False) -> list[str]:
    return dependencies.changed_since(run.tags, store.tracking, if_in_doubt=if_in_doubt)


def _defining_files(blueprint: Blueprint) -> list[str]:
    """Returns the files of the model's class and of an own task's."""
    components = [blueprint.model, *filter(_is_users, [blueprint.task])]
    return list(dict.fromkeys(map(_file_of, components)))


def _file_of(component: Component) -> str:
    """Returns the file that defines a component, or else its name."""
    try:
        return os.path.relpath(inspect.getfile(locate(component, "model")))
    except (UserError, TypeError):
        return component.target


def _name(component: Component) -> str:
    return component.target.rpartition(".")[2]


def _is_users(component: Component) -> bool:
    return is_users_target(component.target)


def _refusal(
    origin: str, files: list[str], cause: str, store: Store, run: StoredRun | None
) -> Edited:
    way_back = "Put the original back"
    are_absent = all(name.endswith(".py") and not Path(name).exists() for name in files)
    if run and (copy := _copy_of(store, run)):
        place = run.local_artifacts / copy if run.local_artifacts else f"the run's artifact {copy}"
        first = "Unzip" if are_absent else "Keep your version under another name, and unzip"
        way_back = f"{first} the original from {place}"
    elif run and (commit := run.tags.get("mlflow.source.git.commit")):
        way_back += f" (the run began at git commit {commit[:12]})"
    if are_absent:
        return Edited(
            f"The code of {origin} is not in this folder ({', '.join(files)}). Work in the "
            f"project's folder, or {way_back[0].lower()}{way_back[1:]}."
        )
    return Edited(
        f"The code of {origin} has changed ({', '.join(files)}), and {cause}. {way_back}. "
        "To use the code as it is now, add tracking.trust=edits."
    )
