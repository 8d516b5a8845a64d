"""`pipeline=parity`, which checks a device against the reference, on a model and by operator."""

from ropeway.pipelines.stages.parity.stage import Parity

__all__ = ["Parity"]
