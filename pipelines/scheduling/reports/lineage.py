"""What a pipeline's parent run holds: its stages' lineage, a picture and the last scores."""

import json

from ropeway.pipelines.scheduling.graph import Trial
from ropeway.pipelines.scheduling.reports.picture import draw_graph
from ropeway.pipelines.tracking.goal import TAG_PREFIX
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.stored import PRUNED_TAG, WEIGHTS_TAG

FORMAT = 1
_INHERITED_TAGS = ("device.", "data.sha256", TAG_PREFIX, PRUNED_TAG)


def record(parent: Run, trial: Trial) -> None:
    """Logs the stages' lineage, their graph and the final weights' scores on the parent."""
    nodes = trial.nodes
    lineage = {
        name: {
            "state": node.state,
            "reason": node.why,
            "run": node.run and node.run.id,
            "identity": node.run and node.run.tags_under("identity."),
            "inputs": {k: nodes[s].uris.get(x) for k, (s, x) in node.stage.inputs.items()},
            "outputs": node.uris,
        }
        for name, node in nodes.items()
    }
    parent.text(
        "pipeline/lineage.json", json.dumps({"format": FORMAT, "stages": lineage}, indent=1)
    )
    states = {name: (x.state, x.tags.get("device.actual", "")) for name, x in nodes.items()}
    draw_graph(parent, trial.job.stages, states)
    # The scored node's results represent the pipeline, in a comparison and as `from_run`.
    if "weights" in trial.scored.outputs and trial.scored.has_result and (last := trial.scored.run):
        parent.metrics({k: x for k, x in last.metrics.items() if k.startswith(("best/", "test/"))})
        facts = {k: x for k, x in last.tags.items() if k.startswith(_INHERITED_TAGS)}
        parent.tags({WEIGHTS_TAG: last.id} | facts)
