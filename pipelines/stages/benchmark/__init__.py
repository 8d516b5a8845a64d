"""`pipeline=benchmark`, which measures a device's speed beside the reference device's."""

from ropeway.pipelines.stages.benchmark.stage import Benchmark

__all__ = ["Benchmark"]
