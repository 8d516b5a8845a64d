"""The tables and pictures that stages log."""

from ropeway.pipelines.stages.reports.curves import draw_curves
from ropeway.pipelines.stages.reports.inputs import describe_inputs, describe_program
from ropeway.pipelines.stages.reports.scores import report_split

__all__ = ["describe_inputs", "describe_program", "draw_curves", "report_split"]
