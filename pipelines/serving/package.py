"""Writing a folder in MLflow's model format: StableHLO, safetensors and two modules of source.

By hand, as importing MLflow to do it would cost a run seconds.
"""

import functools
import hashlib
import importlib.metadata
import json
import platform
import shutil
from pathlib import Path

import jax
import numpy as np
import yaml

from ropeway.pipelines.data import readers
from ropeway.pipelines.keeping import kept
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays

FOLDER = "model"
FORMAT = 1
_REQUIRED = ("mlflow", "jax", "jaxlib", "flatbuffers", "numpy", "pandas", "pillow", "safetensors")


def write(folder: Path, network: Network, weights_file: Path) -> None:
    program = kept("models", network, lambda: _program(network))
    shutil.rmtree(folder, ignore_errors=True)  # a run that was trained for longer has one
    (data := folder / "data").mkdir(parents=True)
    (data / "forward.stablehlo").write_bytes(program)
    shutil.copyfile(weights_file, data / "weights.safetensors")
    like = network.preprocessing
    facts = {
        "format": FORMAT,
        "class_names": list(network.class_names),
        "stored_shape": list(like.stored_shape),
        "max_value": like.max_value,
        "fit": like.fit,
        "columns": list(like.columns),
    }
    (data / "model.json").write_text(json.dumps(facts))

    module, sources = _code()
    (code := folder / "code" / module).mkdir(parents=True)
    for name, source in sources.items():
        (code / name).write_text(source, encoding="utf-8")
    versions = {name: importlib.metadata.version(name) for name in _REQUIRED}
    (folder / "requirements.txt").write_text("".join(f"{k}=={x}\n" for k, x in versions.items()))
    python = platform.python_version()
    environment = {
        "python": python,
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    (folder / "python_env.yaml").write_text(yaml.safe_dump(environment))
    flavor = {
        "loader_module": f"{module}.loader",
        "code": "code",
        "data": "data",
        "env": {"virtualenv": "python_env.yaml"},
        "python_version": python,
    }
    # The only input type that MLflow lets through for arrays and for files alike.
    inputs = [{"type": "tensor", "tensor-spec": {"dtype": "object", "shape": [-1]}}]
    outputs = [{"type": "double", "name": name, "required": True} for name in network.class_names]
    description = {
        "flavors": {"python_function": flavor},
        "signature": {"inputs": json.dumps(inputs), "outputs": json.dumps(outputs)},
        "metadata": facts,
        "mlflow_version": versions["mlflow"],
    }
    (folder / "MLmodel").write_text(yaml.safe_dump(description))


def _program(network: Network) -> bytes:
    """For one example, as not every model can be traced with a free batch size."""

    def forward(arrays: Arrays, inputs: jax.Array) -> jax.Array:
        weights = network.shapes.filled(arrays)
        return jax.nn.softmax(network.apply(weights, inputs).logits)

    arrays = network.shapes.arrays
    inputs = jax.ShapeDtypeStruct((1, *network.preprocessing.stored_shape), np.float32)
    return bytes(jax.export.export(jax.jit(forward), platforms=["cpu"])(arrays, inputs).serialize())


@functools.cache
def _code() -> tuple[str, dict[str, str]]:
    """Named by its content, so that models from two versions of Ropeway load side by side."""
    loader = Path(__file__).with_name("loader.py").read_text(encoding="utf-8")
    sources = {
        "__init__.py": "",
        "loader.py": loader.replace(f"from {readers.__name__} import", "from . import"),
        "pictures.py": Path(readers.__file__).with_name("pictures.py").read_text(encoding="utf-8"),
    }
    return f"ropeway_model_{hashlib.sha256(repr(sources).encode()).hexdigest()[:8]}", sources
