"""`pipeline=gate`, which stops a pipeline unless its weights score well on validation data."""

from ropeway.pipelines.stages.gate.stage import Gate

__all__ = ["Gate"]
