"""The wiring that gives a stage the outputs of earlier stages."""

import shutil
from dataclasses import replace
from pathlib import Path

from ropeway.conf.schema import Config
from ropeway.errors import UserError, suggest
from ropeway.pipelines.scheduling.graph import Node, Trial
from ropeway.pipelines.system.files import make_shared_folder, shared_lock
from ropeway.pipelines.tracking.provenance.dependencies import INPUTS_FOLDER
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun

_TAKE_A_RUN = ("from_run", "model.pretrained", "teachers.")  # the others take a path


def check(trial: Trial) -> None:
    """Refuses an input that names an unknown output, or gives something else for weights."""
    for name, node in trial.nodes.items():
        for key, (source, output) in node.stage.inputs.items():
            if output not in (outputs := trial.nodes[source].outputs):
                fix = suggest(output, outputs) if outputs else "It has none."
                raise UserError(
                    f"The stage {name} refers to {source}.{output}, "
                    f"which is not an output of {source}. {fix}"
                )
            if key.startswith(_TAKE_A_RUN) and output != "weights":
                raise UserError(
                    f"The stage {name} gives {source}.{output} to {key}, which takes weights."
                )


def fill(node: Node, store: Store) -> None:
    """Puts earlier stages' outputs in place of the placeholders of a node's job.

    If that changes the job, the node's inspection and decision are cleared.
    """
    nodes, wiring = node.trial.nodes, node.stage.inputs
    uris = {key: nodes[source].uris[output] for key, (source, output) in wiring.items()}
    if uris != node.job.inputs:
        tree = node.stage.job.config.model_dump(mode="json")
        for key, (source, output) in wiring.items():
            run, artifact = nodes[source].run, nodes[source].outputs[output]
            assert run
            *sections, leaf = key.split(".")
            section = tree
            for name in sections:
                section = section[name]
            section[leaf] = (
                run.id if key.startswith(_TAKE_A_RUN) else str(_local_copy(store, run, artifact))
            )
        node.job = replace(node.stage.job, config=Config.model_validate(tree), inputs=uris)
        node.inspection = node.decision = None


def _local_copy(store: Store, run: StoredRun, name: str) -> Path:
    """Downloads an artifact once, to a fixed path, so that caches and resumes find it again."""
    path = store.tracking.dir / INPUTS_FOLDER / f"{run.id}-{run.resumes}" / name
    make_shared_folder(path.parent, store.tracking.dir)
    with shared_lock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            draft = path.with_name(f".{path.name}.draft")
            shutil.rmtree(draft, ignore_errors=True)
            with store.artifact(run, name) as fetched:
                shutil.move(fetched, draft)
            draft.replace(path)
    return path
