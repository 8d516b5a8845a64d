"""Writes a folder in MLflow's model format: StableHLO, safetensors and a few source modules.

The files are written directly, because importing MLflow to do it would cost each run seconds.
"""

import importlib.metadata
import json
import platform
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax
import yaml

from ropeway.pipelines.data.fields.field import to_json
from ropeway.pipelines.serving import predictions, runtime, text
from ropeway.pipelines.system.files import link_or_copy
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.trained import weights_file
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.training.network import Network

FOLDER, DATA_FOLDER = "model", "model/data"
PROGRAM_FILE = f"{DATA_FOLDER}/forward.stablehlo"
FORMAT = 5  # each model carries its own loader, so a model of any format still opens
_REQUIRED = "mlflow jax jaxlib flatbuffers numpy pandas pillow pyarrow safetensors"


def exported(network: Network, task: Task, blueprint: Blueprint) -> jax.export.Exported:
    """Exports the task's prediction for any batch size, or a language model's decoding step."""
    if text.serves_text(task):
        return text.exported(network, blueprint)
    return predictions.exported(network, task)


def write(
    folder: Path,
    program: jax.export.Exported,
    network: Network,
    blueprint: Blueprint,
    task: Task,
    weights_folder: Path,
) -> None:
    """Writes the model folder, and replaces any that exists."""
    shutil.rmtree(folder, ignore_errors=True)  # a finished run that is extended already has one
    (data := folder / "data").mkdir(parents=True)
    (data / "forward.stablehlo").write_bytes(program.serialize())
    for name in weights_file.FILE_NAME, *[weights_file.BASE_FILE] * bool(blueprint.lora):
        link_or_copy(weights_folder / name, data / name)
    schema = blueprint.schema
    if text.serves_text(task):
        flavor = text.flavor(network, blueprint)
    else:
        flavor = predictions.flavor(program, schema, task)
    facts = {"format": FORMAT, "schema": to_json(schema), **flavor.facts}
    (data / "model.json").write_text(json.dumps(facts))

    runtime.write(folder / "code" / (package := runtime.unique_name()))
    loader = f"{package}.serving.{flavor.loader}"
    entry_point = {"loader_module": loader, "code": "code", "data": "data"}
    description = {
        "flavors": {"python_function": entry_point | _write_environments(folder, flavor.packages)},
        "signature": {name: json.dumps(x) for name, x in flavor.schemas.items()},
        "metadata": {"format": FORMAT, **flavor.metadata},
        "mlflow_version": importlib.metadata.version("mlflow"),
    }
    if row := schema.typical_row():  # so that no real row is published
        example = {"columns": [column.name for column in schema.columns], "data": [row]}
        description["saved_input_example_info"] = _write_example(folder, example)
    (folder / "MLmodel").write_text(yaml.safe_dump(description))


def _write_environments(folder: Path, extras: Sequence[str]) -> dict[str, object]:
    """Pins the packages for each of MLflow's environment managers. Returns the MLmodel entries."""
    python = platform.python_version()
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in (*_REQUIRED.split(), *extras)]
    (folder / "requirements.txt").write_text("".join(f"{pin}\n" for pin in pins))
    virtualenv = {
        "python": python,
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    conda = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": pins}],
    }
    (folder / "python_env.yaml").write_text(yaml.safe_dump(virtualenv))
    (folder / "conda.yaml").write_text(yaml.safe_dump(conda))
    files = {"virtualenv": "python_env.yaml", "conda": "conda.yaml"}
    return {"env": files, "python_version": python}


def _write_example(folder: Path, example: object) -> dict[str, str]:
    (folder / "input_example.json").write_text(json.dumps(example))
    (folder / "serving_input_example.json").write_text(json.dumps({"dataframe_split": example}))
    return {
        "artifact_path": "input_example.json",
        "serving_input_path": "serving_input_example.json",
        "type": "dataframe",
        "pandas_orient": "split",
    }
