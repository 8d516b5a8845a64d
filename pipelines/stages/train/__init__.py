"""`pipeline=train`, which trains a model, and then tests and stores its best weights.

`stage` runs the loop, whose events go to `recorder`, `progress` and `saving`. `finishing` follows.
"""

from ropeway.pipelines.stages.train.stage import Train

__all__ = ["Train"]
