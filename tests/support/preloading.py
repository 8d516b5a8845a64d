"""What the fork server does once, so that no command has to.

Nothing here may start JAX's back end or a Python thread, or leave a file open.
"""

import importlib
import threading

LIBRARIES = """
chardet filelock pandas PIL.Image PIL.ImageCms PIL.ImageDraw PIL.ImageOps pooch psutil pydantic.main
pyarrow.compute pyarrow.csv pyarrow.parquet
rich.live rich.panel rich.progress rich.table safetensors.numpy yaml
hydra hydra._internal.config_loader_impl hydra._internal.hydra hydra.utils
jax jax.experimental.multihost_utils jax.extend jax.flatten_util jaxlib.mlir.dialects.mhlo
flax.nnx optax
matplotlib.backends.backend_agg matplotlib.figure scipy.ndimage scipy.stats
sklearn.datasets sklearn.metrics
mlflow mlflow.store.model_registry.sqlalchemy_store mlflow.store.tracking.sqlalchemy_store
alembic.command mlflow.store.tracking.sqlalchemy_workspace_store sqlalchemy.dialects.sqlite
"""
# Ropeway's own modules, with all that they import.
OWN = """
cli.main launch.commands launch.running scheduling.runner scheduling.workers.local
scheduling.workers.work
stages.train stages.evaluate stages.predict stages.parity.stage tasks.classification
tracking.delivery
"""


def preload():
    """Imports the libraries, and does the set-up that they leave for their first use."""
    for name in LIBRARIES.split():
        importlib.import_module(name)
    for name in OWN.split():
        importlib.import_module(f"ropeway.pipelines.{name}")

    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.plugins import Plugins
    from jax._src import xla_bridge
    from sqlalchemy.orm import configure_mappers

    configure_mappers()
    Plugins.instance()
    OverridesParser.create().parse_overrides(["a.b=c", "+a=[1,2.5]", "~a", "a=0,1", "a=range(1)"])
    assert not xla_bridge.backends_are_initialized()
    assert threading.active_count() == 1
