"""Giving a stage the outputs of earlier ones."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from ropeway.conf.job import Job, StageJob
from ropeway.conf.schema import Config
from ropeway.errors import UserError, suggest
from ropeway.pipelines.scheduling.record import Outcome
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun

_TAKE_A_RUN = ("from_run", "model.pretrained")  # any other setting is given a path


def check(stages: Mapping[str, StageJob], outputs: Mapping[str, dict[str, str]]) -> None:
    """Refuses an input that names no output, or another output where weights are needed."""
    for name, stage in stages.items():
        for key, (source, output) in stage.inputs.items():
            if output not in outputs[source]:
                fix = suggest(output, outputs[source]) if outputs[source] else "It has none."
                raise UserError(
                    f"The stage {name} refers to {source}.{output}, "
                    f"which is no output of {source}. {fix}"
                )
            if key in _TAKE_A_RUN and output != "weights":
                raise UserError(
                    f"The stage {name} gives {source}.{output} to {key}, which takes weights."
                )


def filled(stage: StageJob, outcomes: Mapping[str, Outcome], store: Store) -> Job:
    """Returns a stage's job with earlier stages' outputs in place of its placeholders."""
    tree, uris = stage.job.config.model_dump(mode="json"), {}
    for key, (source, output) in stage.inputs.items():
        run, artifact = outcomes[source].run, outcomes[source].outputs[output]
        assert run
        uris[key] = outcomes[source].uris[output]
        *sections, leaf = key.split(".")
        section = tree
        for name in sections:
            section = section[name]
        section[leaf] = run.id if key in _TAKE_A_RUN else str(_local_copy(store, run, artifact))
    return replace(stage.job, config=Config.model_validate(tree), inputs=uris)


def _local_copy(store: Store, run: StoredRun, name: str) -> Path:
    """At a path that stays the same, so that caches and resumes find it again."""
    path = store.tracking.dir / ".inputs" / f"{run.id}-{run.resumes}" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            draft = path.with_name(f".{path.name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            with store.artifact(run, name) as fetched:
                shutil.move(fetched, draft)
            draft.replace(path)
    return path
