"""The tables, pictures and tags that stages log for every task. Tasks add reports of their own."""

from ropeway.pipelines.stages.reports.inputs import describe_inputs, describe_program
from ropeway.pipelines.stages.reports.plan import plan_of
from ropeway.pipelines.stages.reports.scores import (
    baselines,
    draw_curves,
    report_split,
    show_worst_texts,
)

__all__ = [
    "baselines",
    "describe_inputs",
    "describe_program",
    "draw_curves",
    "plan_of",
    "report_split",
    "show_worst_texts",
]
