"""Running a pipeline from Python."""

import json
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ropeway.errors import RunFailed, UserError
from ropeway.interpreter import python_command


@dataclass(frozen=True)
class Result:
    """A finished run as `run` returns it: its id, metrics, tags and folder of artifacts."""

    run_id: str  # for from_run: MLflow's id, or Ropeway's own while the store is out of reach
    name: str
    metrics: dict[str, float]  # each one's last value
    history: dict[str, dict[int, float]]  # by metric and step
    tags: dict[str, str]
    artifacts: Path


def run(*overrides: str, quiet: bool = False) -> Result:
    """Runs a pipeline with command-line overrides: `run("model=mlp", "device=openvino")`.

    Each call has a process of its own, since JAX fixes its devices once for each. So a `_target_`
    must be in a file, not in the notebook. Raises `UserError` or `RunFailed`.
    """
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        command = python_command("ropeway.pipelines.cli.main:serve_call", str(answer), *overrides)
        lines = _relay(command, quiet)
        if not answer.exists():
            raise RunFailed("".join(["The run's process ended with:\n", *lines[-30:]]))
        facts = json.loads(answer.read_text())
    if "error" in facts:
        kind = UserError if facts["exit_code"] == UserError.exit_code else RunFailed
        raise kind(facts["error"])
    history = {name: dict(points) for name, points in facts["history"].items()}
    metrics = {name: points[max(points)] for name, points in history.items()}
    return Result(
        facts["run_id"], facts["name"], metrics, history, facts["tags"], Path(facts["artifacts"])
    )


def _relay(command: list[str], quiet: bool) -> list[str]:
    """Through `print`, which a notebook shows. An interrupt lets the run save a checkpoint."""
    lines = []
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line)
                if not quiet:
                    print(line, end="", flush=True)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            print(process.communicate()[0], end="")
            raise
    return lines
