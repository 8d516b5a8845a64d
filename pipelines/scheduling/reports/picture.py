"""A pipeline's graph, drawn from left to right."""

from collections import defaultdict
from collections.abc import Mapping

from ropeway.conf.job import StageJob
from ropeway.pipelines.tracking.run import Run

_COLOURS = {"ran": "#bfe3c0", "reused": "#cfe0f5", "given": "#cfe0f5", "FAILED": "#f5b8b1"}
_HALF_WIDTH = 0.27


def draw_graph(
    run: Run, stages: Mapping[str, StageJob], states: Mapping[str, tuple[str, str]]
) -> None:
    """Draws the stages and their dependencies into the run's `pipeline/graph.png`.

    `states` has each stage's state and device.
    """
    edges = {
        name: dict.fromkeys(stage.after, "") | dict(stage.inputs.values())
        for name, stage in stages.items()
    }
    depths: dict[str, int] = {}
    columns: dict[int, list[str]] = defaultdict(list)
    for name, sources in edges.items():
        depths[name] = max((depths[source] + 1 for source in sources), default=0)
        columns[depths[name]].append(name)
    positions = {
        name: (x, row - (len(names) - 1) / 2)
        for x, names in columns.items()
        for row, name in enumerate(names)
    }
    tallest = max(map(len, columns.values()))
    with run.figure("pipeline/graph.png", 1.9 * len(columns), 1.6 + tallest) as drawing:
        from matplotlib.patches import FancyArrowPatch, Rectangle

        axes = drawing.subplots()
        axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(tallest / 2 + 0.8, -tallest / 2 - 0.2))
        axes.set_axis_off()
        axes.set_title(f"{run.name[:60]}\nsolid: an input; dashed: only waits")
        for name, (x, y) in positions.items():
            state, device = states[name]
            colour = _COLOURS.get(state, "#eeeeee")
            corner = x - _HALF_WIDTH, y - 0.3
            axes.add_patch(Rectangle(corner, 2 * _HALF_WIDTH, 0.6, fc=colour, ec="grey", zorder=2))
            axes.text(x, y - 0.11, name[:14], ha="center", va="center", weight="bold")
            axes.text(x, y + 0.12, f"{state}\n{device}".strip(), ha="center", va="center", size=7)
            for source, output in edges[name].items():
                left, level = positions[source]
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
