"""What the fork server does once, so that no command has to.

Nothing here may start JAX's back end or a Python thread, or leave a file open.
"""

import hashlib
import importlib
import os
import pickle
import threading
from contextlib import suppress
from pathlib import Path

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
CONFIGS_VARIABLE = "TESTS_COMPOSED_CONFIGS"  # a folder that lasts for one run of pytest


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
    if CONFIGS_VARIABLE in os.environ:  # the benchmarks use this server without pytest
        share_composed_configs()
    Plugins.instance()
    OverridesParser.create().parse_overrides(["a.b=c", "+a=[1,2.5]", "~a", "a=0,1", "a=range(1)"])
    assert not xla_bridge.backends_are_initialized()
    assert threading.active_count() == 1


def share_composed_configs():
    """Lets Hydra compose each choice of shipped files once, for all of the tests' processes."""
    from hydra._internal.config_loader_impl import ConfigLoaderImpl

    load, folder = ConfigLoaderImpl.load_configuration, Path(os.environ[CONFIGS_VARIABLE])

    def load_once(loader, name, overrides, mode):
        paths = [each.path for each in loader.get_search_path().get_path()]
        has_own_files = any(path.startswith(("file://", "project://")) for path in paths)
        if has_own_files or any("hydra" in line or "$" in line for line in overrides):
            return load(loader, name, overrides, mode)
        file = folder / hashlib.sha256(repr((paths, name, overrides, mode)).encode()).hexdigest()
        if os.access(file, os.R_OK):
            config = pickle.loads(file.read_bytes())
            config.hydra.runtime.cwd = str(Path.cwd())
            return config
        config = load(loader, name, overrides, mode)
        with suppress(OSError):  # a command of another user may not write there
            (partial := file.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(config))
            partial.replace(file)
        return config

    ConfigLoaderImpl.load_configuration = load_once
