"""What a pipeline's parent run holds: its stages' lineage, a picture and the last scores."""

import json

from ropeway.pipelines.scheduling.graph import State, Trial
from ropeway.pipelines.tracking.goal import TAG_PREFIX
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.stored import PRUNED_TAG, WEIGHTS_TAG

FORMAT = 1
_INHERITED_TAGS = ("device.", "data.sha256", TAG_PREFIX, PRUNED_TAG)
_COLOURS = {
    State.RAN: "#bfe3c0",
    State.REUSED: "#cfe0f5",
    State.GIVEN: "#cfe0f5",
    State.FAILED: "#f5b8b1",
}
_HALF_WIDTH = 0.27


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
    _draw(parent, trial)
    # The scored node's results represent the pipeline, in a comparison and as `from_run`.
    if "weights" in trial.scored.outputs and trial.scored.has_result and (last := trial.scored.run):
        parent.metrics({k: x for k, x in last.metrics.items() if k.startswith(("best/", "test/"))})
        facts = {k: x for k, x in last.tags.items() if k.startswith(_INHERITED_TAGS)}
        parent.tags({WEIGHTS_TAG: last.id} | facts)


def _draw(parent: Run, trial: Trial) -> None:
    """Draws the stages and their dependencies, from left to right."""
    columns = trial.columns
    positions = {
        node: (x, row - (len(nodes) - 1) / 2)
        for x, nodes in enumerate(columns)
        for row, node in enumerate(nodes)
    }
    tallest = max(map(len, columns))
    with parent.figure("pipeline/graph.png", 1.9 * len(columns), 1.6 + tallest) as drawing:
        from matplotlib.patches import FancyArrowPatch, Rectangle

        axes = drawing.subplots()
        axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(tallest / 2 + 0.8, -tallest / 2 - 0.2))
        axes.set_axis_off()
        axes.set_title(f"{parent.name[:60]}\nsolid: an input; dashed: only waits")
        for node, (x, y) in positions.items():
            state, device = node.state, node.tags.get("device.actual", "")
            colour = _COLOURS.get(state, "#eeeeee")
            corner = x - _HALF_WIDTH, y - 0.3
            axes.add_patch(Rectangle(corner, 2 * _HALF_WIDTH, 0.6, fc=colour, ec="grey", zorder=2))
            axes.text(x, y - 0.11, node.name[:14], ha="center", va="center", weight="bold")
            axes.text(x, y + 0.12, f"{state}\n{device}".strip(), ha="center", va="center", size=7)
            edges = dict.fromkeys(node.stage.after, "") | dict(node.stage.inputs.values())
            for source, output in edges.items():
                left, level = positions[trial.nodes[source]]
                is_long = x - left > 1  # the arrow passes below the stages between
                start = (left, level + 0.3) if is_long else (left + _HALF_WIDTH, level)
                end = (x, y + 0.3) if is_long else (x - _HALF_WIDTH, y)
                arrow = FancyArrowPatch(
                    start,
                    end,
                    connectionstyle=f"arc3,rad={0.9 / (x - left) * is_long}",
                    arrowstyle="-|>",
                    mutation_scale=10,
                    linestyle="-" if output else "--",
                    color="black" if output else "grey",
                )
                axes.add_patch(arrow)
                if not is_long:
                    middle = (start[0] + end[0]) / 2, (start[1] + end[1]) / 2 - 0.16
                    axes.text(*middle, output, ha="center", size=7)
