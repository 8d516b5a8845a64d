"""What a pipeline's parent run holds: its stages' outcomes, their lineage and a picture."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from ropeway.conf.job import StageJob
from ropeway.conf.schema import TrackingConfig
from ropeway.pipelines import terminal
from ropeway.pipelines.goal import TAG_PREFIX
from ropeway.pipelines.scheduling.picture import draw_graph
from ropeway.pipelines.tracking.run import Run, RunSpec, start_run
from ropeway.pipelines.tracking.stored import WEIGHTS_TAG, StoredRun
from ropeway.pipelines.tracking.ui import route

FORMAT = 1


@dataclass(frozen=True)
class Outcome:
    """The state in which a stage ended, the reason for it, and the run with its outputs."""

    state: str
    reason: str
    run: StoredRun | None = None  # that holds the outputs
    outputs: dict[str, str] = field(default_factory=dict)  # each one's artifact

    @property
    def uris(self) -> dict[str, str]:
        return {k: f"runs:/{self.run.id}/{x}" for k, x in self.outputs.items()} if self.run else {}

    @property
    def device(self) -> str:
        return self.run.tags.get("device.actual", "") if self.run else ""


def show(outcomes: Mapping[str, Outcome]) -> None:
    """Prints a table of the stages' outcomes."""
    rows = [(name, x.state, x.run, x.device, x.reason) for name, x in outcomes.items()]
    terminal.show_table(("Stage", "State", "Run", "Device", "Why"), rows)


def point_to(tracking: TrackingConfig, spec: RunSpec, outcome: Outcome) -> None:
    """Records a child run for a stage that did not run, with a link to the run that stands in.

    The child claims no result of its own.
    """
    assert outcome.run
    link = route(outcome.run.experiment_id, outcome.run.id)
    with start_run(tracking, spec) as run:
        note = f"Not run again. Its results are in [{outcome.run.id}]({link})."
        run.tags({"stage.reused": outcome.run.id, "mlflow.note.content": note})
        if outcome.run.has_weights:
            run.tags({WEIGHTS_TAG: outcome.run.id})


def conclude(parent: Run, stages: Mapping[str, StageJob], outcomes: Mapping[str, Outcome]) -> None:
    """Logs on the parent run the stages' lineage, their graph and the last weights' scores."""
    lineage = {
        name: {
            "state": outcome.state,
            "reason": outcome.reason,
            "run": outcome.run and outcome.run.id,
            "identity": outcome.run and outcome.run.tags_under("identity."),
            "inputs": {k: outcomes[s].uris.get(x) for k, (s, x) in stages[name].inputs.items()},
            "outputs": outcome.uris,
        }
        for name, outcome in outcomes.items()
    }
    parent.text(
        "pipeline/lineage.json", json.dumps({"format": FORMAT, "stages": lineage}, indent=1)
    )
    draw_graph(parent, stages, {name: (x.state, x.device) for name, x in outcomes.items()})
    # The last weights speak for the pipeline: in a sweep's ranking, and as `from_run`.
    trained = [x.run for x in outcomes.values() if "weights" in x.outputs]
    if trained and (last := trained[-1]):
        parent.metrics({k: x for k, x in last.metrics.items() if k.startswith(("best/", "test/"))})
        facts = {
            k: x
            for k, x in last.tags.items()
            if k.startswith(("device.", "data.sha256", TAG_PREFIX))
        }
        parent.tags({WEIGHTS_TAG: last.id} | facts)
