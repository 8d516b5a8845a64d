"""Declarative JAX experiment pipelines, tracked in MLflow.

Importing this package is cheap: JAX and MLflow load only when work starts.
"""

from ropeway.api import Result, run
from ropeway.errors import RunFailed, UserError

__all__ = ["Result", "RunFailed", "UserError", "run"]
