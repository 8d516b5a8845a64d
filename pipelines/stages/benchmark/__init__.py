"""How fast is a device, beside the reference?"""

from ropeway.pipelines.stages.benchmark.stage import Benchmark

__all__ = ["Benchmark"]
