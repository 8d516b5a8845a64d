"""`pipeline=register`, which puts a run's model into MLflow's registry under an alias."""

import hashlib
from contextlib import AbstractContextManager
from pathlib import Path

from ropeway.conf.schema import Name
from ropeway.errors import UserError
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.serving import package
from ropeway.pipelines.stages.loading import require_from_run
from ropeway.pipelines.tracking import registry
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.trained import weights_file


class Register:
    """The stage that adds a run's model to the registry, and gives it an alias."""

    publishes = True

    def __init__(
        self,
        *,
        name: Name,
        alias: registry.Alias,
        onnx: Path | None,
        from_run: str | None,
        store: Store,
    ) -> None:
        from_run = require_from_run(from_run)
        self.name, self.alias, self.store = name, alias, store
        self.source = store.find_weights(from_run)
        if not store.artifact_names(self.source, package.FOLDER):
            raise UserError(f"{self.source} holds no model. Its tag model.error says why.")
        # The served model has its own program, so it does not matter whether the code has changed.
        weights_file.read(self._served_file, f"the served model of {self.source}", self.source.tags)
        self.tags = {
            k: x for k, x in self.source.tags.items() if k in ("weights.sha256", "data.sha256")
        }
        if onnx:
            if not onnx.is_file():
                raise UserError(f"pipeline.onnx={onnx} is not a file. Check the path.")
            self.tags["onnx.sha256"] = hashlib.sha256(onnx.read_bytes()).hexdigest()
        self.plan = {"weights": str(self.source)}

    def _served_file(self, name: str) -> AbstractContextManager[Path]:
        folder = "" if name == weights_file.SEEN_FILE else f"{package.DATA_FOLDER}/"
        return self.store.artifact(self.source, folder + name)

    def run(self, run: Run) -> dict[str, float]:
        lineage = {key: uri for key, uri in run.given_tags.items() if key.startswith("input.")}
        version, is_new = registry.register(
            self.store, self.name, self.alias, self.source, package.FOLDER, self.tags | lineage
        )
        run.tags(
            registry.alias_tag(self.name, self.alias, version)
            | {"registry.version": version.number}
        )
        self.store.set_tags(self.source, {registry.REGISTERED_TAG: self.name})
        age = "the new" if is_new else "the existing"
        terminal.say(f"models:/{self.name}@{self.alias} is now {age} version {version.number}.")
        return {}
