"""MLflow's model registry."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from ropeway.conf.schema import Name
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun, paged

REGISTERED_TAG = "registry.model"  # on a run whose model is registered
_SEEN_TAG = "registry.seen"


def _unreserved(alias: str) -> str:
    if re.fullmatch(r"latest|v\d+|.*\..*", alias, re.IGNORECASE):
        raise ValueError("is not an alias that MLflow allows. Choose another")
    return alias


Alias = Annotated[Name, AfterValidator(_unreserved)]


@dataclass(frozen=True)
class Version:
    """One version of a registered model, and the run that it comes from."""

    number: str
    run_id: str | None


def holder(store: Store, name: str, alias: str) -> Version | None:
    """Returns the version of a registered model that holds an alias, if any."""
    if not store.exists():
        return None
    with store.using(f"the registered model {name}") as client:
        model = client.search_registered_models(f"name = '{name}'")
        if not model or alias not in client.get_registered_model(name).aliases:
            return None
        version = client.get_model_version_by_alias(name, alias)
    return Version(str(version.version), version.run_id)


def register(
    store: Store, name: str, alias: str, run: StoredRun, artifact: str, tags: Mapping[str, str]
) -> tuple[Version, bool]:
    """Registers a run's model under a name, and gives it the alias.

    Returns its version, and whether that version is new.
    """
    with store.using(f"the registered model {name}", to_write=True) as client:
        from mlflow.exceptions import MlflowException

        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        known = client.search_model_versions(f"name = '{name}' and run_id = '{run.id}'")
        source = f"{client.get_run(run.id).info.artifact_uri}/{artifact}"
        version = known[0] if known else client.create_model_version(name, source, run.id)
        for key, value in tags.items():
            client.set_model_version_tag(name, version.version, key, value)
        client.set_registered_model_alias(name, alias, version.version)
    return Version(str(version.version), run.id), not known


def registered_runs(store: Store) -> set[str]:
    """Returns the ids of the runs whose models are in the registry, by whoever registered them."""
    if not store.exists():
        return set()
    with store.using("the registered models") as client:
        versions = list(paged(client.search_model_versions))
        logged = {x.source.removeprefix("models:/") for x in versions if x.source and not x.run_id}
        models = [client.get_logged_model(x) for x in logged if re.fullmatch(r"m-\w+", x)]
    run_ids = [x.run_id for x in versions] + [x.source_run_id for x in models]
    return set(filter(None, run_ids))


def alias_tag(name: str, alias: str, version: Version | None) -> dict[str, str]:
    """Returns a tag that records which version holds an alias.

    A run with this tag can be reused only while that version still holds the alias.
    """
    return {_SEEN_TAG: json.dumps([name, alias, version and version.number])}


def alias_is_unchanged(store: Store, run: StoredRun) -> bool:
    """Returns whether the alias in a run's `alias_tag` has not moved, or True without that tag."""
    if _SEEN_TAG not in run.tags:
        return True
    name, alias, _ = json.loads(run.tags[_SEEN_TAG])
    return alias_tag(name, alias, holder(store, name, alias)).items() <= run.tags.items()
