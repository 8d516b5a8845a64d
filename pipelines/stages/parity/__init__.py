"""Does a device compute what the reference does? Asked of a model, and of single operators."""

from ropeway.pipelines.stages.parity.stage import Parity

__all__ = ["Parity"]
