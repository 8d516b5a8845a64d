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
from typing import Any

import jax
import yaml

from ropeway.pipelines.data import readers
from ropeway.pipelines.data.preprocessing import Preprocessing, stored_inputs
from ropeway.pipelines.data.source import map_fields
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.evaluation import predict
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays
from ropeway.pipelines.weights.weights_file import Header

FOLDER = "model"
FORMAT = 2  # a model carries its own loader, so one of any format opens
_REQUIRED = ("mlflow", "jax", "jaxlib", "flatbuffers", "numpy", "pandas", "pillow", "safetensors")


def exported(network: Network, task: Task) -> jax.export.Exported:
    """The task's prediction for one example, as not every model traces with a free batch size."""

    def forward(arrays: Arrays, inputs: Any) -> Arrays:
        return predict(network, task, network.shapes.filled(arrays), inputs)

    arguments = network.shapes.arrays, stored_inputs(network.preprocessing, 1)
    return jax.export.export(jax.jit(forward), platforms=["cpu"])(*arguments)


def write(
    folder: Path, program: jax.export.Exported, header: Header, task: Task, weights_file: Path
) -> None:
    """Writes the whole model folder anew."""
    shutil.rmtree(folder, ignore_errors=True)  # a run that was trained for longer has one
    (data := folder / "data").mkdir(parents=True)
    (data / "forward.stablehlo").write_bytes(program.serialize())
    shutil.copyfile(weights_file, data / "weights.safetensors")
    described = map_fields(_described, header.preprocessing)
    has_fields = isinstance(header.preprocessing, dict)
    columns = {name: list(names) for name, names in task.served_columns().items()}
    facts = {
        "format": FORMAT,
        "class_names": list(header.class_names),
        "answer_columns": columns,
        **({"fields": described} if has_fields else described),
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
    anything = {"type": "tensor", "tensor-spec": {"dtype": "object", "shape": [-1]}}
    inputs = [anything | {"name": name} for name in described] if has_fields else [anything]
    outputs = _output_schema(jax.tree.unflatten(program.out_tree, program.out_avals), columns)
    description = {
        "flavors": {"python_function": flavor},
        "signature": {"inputs": json.dumps(inputs), "outputs": json.dumps(outputs)},
        "metadata": facts,
        "mlflow_version": versions["mlflow"],
    }
    (folder / "MLmodel").write_text(yaml.safe_dump(description))


def _described(like: Preprocessing) -> dict[str, Any]:
    return {
        "stored_shape": list(like.stored_shape),
        "dtype": like.dtype,
        "max_value": like.max_value,
        "fit": like.fit,
        "columns": list(like.columns),
    }


def _output_schema(shapes: Arrays, columns: dict[str, list[str]]) -> list[dict[str, Any]]:
    if columns:
        types = {name: "double" if x.dtype.kind == "f" else "long" for name, x in shapes.items()}
        return [
            {"type": types[name], "name": column, "required": True}
            for name, names in columns.items()
            for column in names
        ]
    specs = {k: {"dtype": x.dtype.name, "shape": [-1, *x.shape[1:]]} for k, x in shapes.items()}
    return [{"name": name, "type": "tensor", "tensor-spec": spec} for name, spec in specs.items()]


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
