"""Declarative JAX experiment pipelines, tracked in MLflow.

Importing this package is cheap: JAX and MLflow load only when work starts.
"""

from ropeway.errors import RunFailed, UserError

__all__ = ["RunFailed", "UserError"]
