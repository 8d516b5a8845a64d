"""Finding and reading stored runs, and taking a run over to resume it."""

import json
import operator
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from ropeway.errors import UserError
from ropeway.pipelines.migrations import runs as migrations
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.tracking import liveness
from ropeway.pipelines.tracking.client import is_forbidden
from ropeway.pipelines.tracking.connection import Connection
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.relocation import with_paths_followed
from ropeway.pipelines.tracking.sqlite import SqliteReader
from ropeway.pipelines.tracking.stored import (
    ARTIFACTS_TAG,
    BEST_TAG,
    CHECKPOINTS,
    CONFIG_FILE,
    ID_TAG,
    OWNER_TAG,
    TRIALS_FILE,
    WEIGHTS_TAG,
    History,
    StoredRun,
    last_used_key,
    paged,
    tally,
)

if TYPE_CHECKING:
    from mlflow.entities import Experiment

    from ropeway.pipelines.tracking.artifacts import Artifacts

_CANDIDATES_SHOWN = 5


class Store(Connection):
    """The MLflow store, for finding and reading runs. Its first use delivers pending journals."""

    def runs(self, *conditions: str, everywhere: bool = False) -> Iterator[StoredRun]:
        """Yields the runs that meet MLflow filter conditions, newest first.

        It searches `tracking.experiment`, or with `everywhere` all experiments.
        """
        if SqliteReader.understands(conditions) and (reader := self._reader()):
            with self._explained("runs"):
                yield from reader.runs(conditions, None if everywhere else self.tracking.experiment)
            return
        if not self.exists():
            return
        with self.using() as client:
            experiments: Iterable[Experiment | None]
            if everywhere:
                experiments = paged(client.search_experiments)
            else:
                experiments = [client.get_experiment_by_name(self.tracking.experiment)]
            if ids := [experiment.experiment_id for experiment in experiments if experiment]:
                found = paged(client.search_runs, ids, " and ".join(conditions))
                yield from map(StoredRun.of, found)

    def find(
        self, reference: str, suits: Callable[[StoredRun], bool] = lambda _: True, kind: str = "run"
    ) -> StoredRun:
        """Returns the run that a reference names: an id or its prefix, a name, `latest` or `best`.

        `latest` is this user's newest run that `suits` accepts. `kind` describes such a run, for
        the error if there is none.
        """
        if reference == "latest":
            user = liveness.user_name()
            mine = (run for run in self.runs() if run.tags.get("mlflow.user") == user)
            if run := next(filter(suits, mine), None):
                return self.settled(run)
            raise UserError(
                f"You have no {kind} in tracking.experiment={self.tracking.experiment} of "
                f"{self.name}. Check both, or name a run."
            )
        matches = self.matches(reference)
        if reference == "best" and not matches:
            return self._best_trial()
        if reference == "best" and len(matches) == 1:
            terminal.say(f"best is the name of {matches[0]}, so no sweep's best trial is taken.")
        if len(matches) == 1:
            return self.settled(matches[0])
        if matches:
            raise UserError(f"{reference} fits several runs: {_listed(matches)}. Give one's id.")
        newest = list(islice(self.runs(), _CANDIDATES_SHOWN))
        hint = f"The newest are {_listed(newest)}." if newest else "Check tracking.uri."
        raise UserError(f"No run in {self.name} has the name or id {reference}. {hint}")

    def find_weights(self, reference: str) -> StoredRun:
        """Returns the run that a reference names or, for a pipeline, the run with its weights."""

        def suits(run: StoredRun) -> bool:
            return (run.has_weights or WEIGHTS_TAG in run.tags) and not run.was_pruned

        run = self.find(reference, suits, "run with weights")
        if WEIGHTS_TAG in run.tags:
            run = self.find(run.tags[WEIGHTS_TAG])
        if not run.has_weights:
            fix = "Name one of its trials, or best." if run.is_sweep else ""
            raise UserError(f"{run} holds no weights. {fix or 'Choose a finished training run.'}")
        return run

    def newest_sweep(self) -> StoredRun:
        """Returns the sweep whose command this user typed last, even if that continued it."""
        key, user = last_used_key(), liveness.user_name()
        sweeps = self.runs("tags.`sweep.key` LIKE '%'")
        if used := [x for x in sweeps if key in x.tags or x.tags.get("mlflow.user") == user]:
            return self.settled(max(used, key=lambda run: float(run.tags.get(key, run.started))))
        raise UserError(
            f"You have no sweep in tracking.experiment={self.tracking.experiment} of {self.name}. "
            "Check both, or name a run."
        )

    def _best_trial(self) -> StoredRun:
        """Returns the run that `best` means, and prints its name.

        If the best trial is a pipeline, this is the run that trained its weights.
        """
        sweep = self.newest_sweep()
        if not sweep.has_ranked_its_trials:
            raise UserError(
                f"best is a trial of your newest sweep, and {sweep} has not come to its end. "
                "Let its command finish, or name a run."
            )
        if not sweep.tags.get(BEST_TAG):
            raise UserError(
                f"best is a trial of your newest sweep, and no finished trial of {sweep} has a "
                "validation score that can rank it. Name a run."
            )
        trial = self.find(json.loads(self.text(sweep, TRIALS_FILE))[0])
        run = self.find(trial.tags[WEIGHTS_TAG]) if WEIGHTS_TAG in trial.tags else trial
        terminal.say(f"The best trial of {sweep} is {run}, with {sweep.tags[BEST_TAG]}.")
        return run

    def matches(self, reference: str) -> list[StoredRun]:
        """Returns the first few runs in any experiment with this name, journal id or id prefix."""
        if not re.fullmatch(r"[A-Za-z0-9._-]+", reference):  # nothing else may enter a filter
            return []
        conditions = [f"attributes.run_name = '{reference}'", f"tags.`{ID_TAG}` = '{reference}'"]
        if re.fullmatch(r"[0-9a-fA-F]+", reference):
            conditions.append(f"attributes.run_id LIKE '{reference.lower()}%'")
        for condition in conditions:
            if found := list(islice(self.runs(condition, everywhere=True), _CANDIDATES_SHOWN)):
                return found
        return []

    def settled(self, run: StoredRun) -> StoredRun:
        """Returns a run read afresh, after delivering its journal and ending the run if it died.

        The journal may lie in another project's folder. A run that is up to date may be returned as
        it is.
        """
        if run.status != "RUNNING" and self._reader() and not run.has_pending_records:
            return run
        from ropeway.pipelines.tracking import delivery

        with self.using() as client:
            delivery.settle(client, run)
            return StoredRun.of(client.get_run(run.id))

    def experiment_name(self, run: StoredRun) -> str:
        """Returns the name of the experiment that holds a run."""
        with self.using() as client:
            return client.get_experiment(run.experiment_id).name

    def history(self, run: StoredRun, names: Iterable[str]) -> History:
        """Returns a run's values of these metrics, by metric and step."""
        if reader := self._reader():
            with self._explained(f"the metrics of {run}"):
                return {name: dict(sorted(reader.history(run, name))) for name in names}
        with self.using(f"the metrics of {run}") as client:
            points = {name: client.get_metric_history(run.id, name) for name in names}
        return {name: dict(sorted((p.step, p.value) for p in ps)) for name, ps in points.items()}

    @contextmanager
    def artifacts(self, run: StoredRun, what: str) -> Iterator["Artifacts"]:
        """Yields a run's files. `what` names those that are wanted, for a failure's message."""
        with self.using(f"{what} of {run}") as client:
            from ropeway.pipelines.tracking.artifacts import Artifacts

            yield Artifacts(client, run.artifact_uri)

    def artifact_names(self, run: StoredRun, folder: str) -> list[str]:
        """Returns the paths of the files and folders directly inside one of a run's folders."""
        if root := self._readable_folder(run):
            return sorted(str(path.relative_to(root)) for path in (root / folder).glob("*"))
        with self.artifacts(run, folder) as artifacts:
            return artifacts.names(folder)

    def _readable_folder(self, run: StoredRun) -> Path | None:
        """Returns the folder of a run's artifacts, if they can be read without loading MLflow."""
        return run.local_artifacts if run.local_artifacts and self._reader() else None

    def lost_artifacts(self, run: StoredRun) -> list[str]:
        """Returns the artifacts that have fewer files or bytes than when the run finished."""
        expected = json.loads(run.tags.get(ARTIFACTS_TAG, "{}"))
        with self.artifacts(run, "the artifacts") as artifacts:
            found = tally(artifacts.sizes(skip=CHECKPOINTS))
        return [
            name
            for name, amounts in expected.items()
            if any(map(operator.lt, found.get(name, (0, 0)), amounts))
        ]

    @contextmanager
    def artifact(self, run: StoredRun, name: str) -> Iterator[Path]:
        """Yields the path of a local copy of an artifact, which is deleted after the block."""
        with tempfile.TemporaryDirectory() as folder:
            if (root := self._readable_folder(run)) and (root / name).is_file():
                with self._explained(f"{name} of {run}"):
                    path = Path(shutil.copy(root / name, folder))
            else:
                with self.artifacts(run, name) as artifacts:
                    path = artifacts.download(name, folder)
            yield path

    def text(self, run: StoredRun, name: str) -> str:
        """Returns the content of a text artifact."""
        with self.artifact(run, name) as file:
            return file.read_text(encoding="utf-8")

    def config(self, run: StoredRun) -> dict[str, Any]:
        """Returns the config that a run stored, in today's form and with today's paths."""
        config = migrations.config(self._raw_config(run))
        config["dataset"] |= run.tags_under("data.settled.")
        return with_paths_followed(config, run.tags, self.tracking)

    def corrections(self, run: StoredRun) -> list[str]:
        """Returns the ways in which a run trains otherwise than with the release that began it."""
        return migrations.corrections(self._raw_config(run))

    def _raw_config(self, run: StoredRun) -> dict[str, Any]:
        return yaml.safe_load(self.text(run, CONFIG_FILE))

    def started_here(self, run: StoredRun) -> bool:
        """Returns whether this user started a run from this project.

        The proof is the run's folder in `tracking.dir`, as anyone can write any tag.
        """
        return Journal(self.tracking.dir / Path(run.tags.get(ID_TAG, "")).name).started(run.id)

    def set_tags(self, run: StoredRun, tags: Mapping[str, str]) -> None:
        """Sets tags on a stored run directly, without a journal."""
        with self.using(to_write=True) as client:
            for key, value in tags.items():
                client.set_tag(run.id, key, value)

    def require_dead(self, run: StoredRun) -> None:
        """Raises `UserError` if the run's process is still alive."""
        if not run.is_alive():
            return
        message = f"{run} is still running on {run.tags.get('host')}. Stop it first."
        if not liveness.is_here(run.tags):
            seconds = liveness.SILENCE_SECONDS
            message += f" If it has died, try again {seconds} seconds after its last heartbeat."
        raise UserError(message)

    def take_over(self, run: StoredRun, journal: Journal) -> History:
        """Makes `journal` the owner of a dead run, and returns the run's metrics so far."""
        self.require_dead(run)
        run_now = self.settled(run)
        from mlflow.entities import Param, RunTag
        from mlflow.exceptions import MlflowException

        tags = liveness.whereabouts() | {OWNER_TAG: str(journal.folder)}
        # A param can be set only once, so of two commands that resume a run, one fails here.
        resume_param = Param(
            f"resume.{run.resumes + 1}", json.dumps({"journal": journal.id, "host": tags["host"]})
        )
        run_tags = [RunTag(*tag) for tag in tags.items()]
        with self.using(to_write=True) as client:
            try:
                client.log_batch(run.id, [], [resume_param], run_tags, synchronous=True)
            except MlflowException as error:
                if (
                    is_forbidden(error)
                    or resume_param.key not in client.get_run(run.id).data.params
                ):
                    raise
                raise UserError(
                    f"Another command has just resumed {run}. Leave it to that one."
                ) from error
            client.update_run(run.id, "RUNNING")
            if "error" in run_now.tags:
                client.delete_tag(run.id, "error")
        journal.write_receipt(run_id=run.id, experiment_id=run.experiment_id)
        return self.history(run, run_now.metrics)


def _listed(runs: list[StoredRun]) -> str:
    return ", ".join(map(str, runs))
