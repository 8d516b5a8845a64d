"""What `ropeway.run` returns, and how a notebook shows it."""

import base64
import html
from dataclasses import dataclass, field
from pathlib import Path

_SPLITS = ("best/val", "val", "test", "baseline/test")


@dataclass(frozen=True)
class Result:
    """A finished run. As a notebook cell's value, it shows its scores and its curves.

    Attributes:
        run_id: MLflow's id, or Ropeway's own while the store is out of reach. Either is a RUN.
        name: The run's name.
        metrics: Each metric's last value.
        history: Each metric's values by step.
        tags: The run's tags, such as `device.actual`.
        artifacts: The folder of its files.

    Example:
        >>> (result.artifacts / "weights.safetensors").exists(), result.tags["device.actual"]
        (True, 'cpu')
    """

    run_id: str
    name: str
    metrics: dict[str, float]
    history: dict[str, dict[int, float]] = field(repr=False)
    tags: dict[str, str] = field(repr=False)
    artifacts: Path

    def _repr_html_(self) -> str:
        device = f" on {self.tags['device.actual']}" if "device.actual" in self.tags else ""
        title = f"<b>{html.escape(self.name)}</b> ({self.run_id}){html.escape(device)}"
        sections = [f"<p>{title}</p>", self._scores_html()]
        if (curves := self.artifacts / "reports/curves.png").exists():
            picture = base64.b64encode(curves.read_bytes()).decode()
            sections.append(f'<img alt="Learning curves" src="data:image/png;base64,{picture}">')
        return "".join(sections)

    def _scores_html(self) -> str:
        """Returns a table with a row for each metric and a column for each split.

        A run without the usual splits gets a column for each prefix of its metrics' names.
        """
        keys = [key.rpartition("/")[::2] for key in self.metrics]
        found = list(dict.fromkeys(split for split, _ in keys))
        splits = [x for x in _SPLITS if x in found and not (x == "val" and "best/val" in found)]
        splits = splits or found
        rows = [["", *splits]]
        for name in dict.fromkeys(name for split, name in keys if split in splits):
            scores = (self.metrics.get(f"{split}/{name}".lstrip("/")) for split in splits)
            rows.append([name, *("" if x is None else f"{x:.4g}" for x in scores)])
        cells = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in rows)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
