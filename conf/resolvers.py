"""The functions that an interpolation such as `${name:...}` can call."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf

from ropeway.conf import hiding, hydra_settings
from ropeway.conf.scheduler import job_variable


def register_resolvers() -> None:
    """Registers Hydra's resolvers, and Ropeway's own beside them."""
    setup_globals()
    OmegaConf.register_new_resolver("hydra", hydra_settings.resolve, replace=True)
    OmegaConf.register_new_resolver("oc.env", hiding.read_variable, replace=True)
    OmegaConf.register_new_resolver("outside_jobs", _outside_jobs, replace=True)
    OmegaConf.register_new_resolver("same_for_each", _same_for_each, replace=True)


def _outside_jobs(value: Sequence[str], *, _root_: DictConfig) -> list[str] | None:
    """Returns the list, or None inside a scheduled job or with a remote launcher."""
    return None if job_variable() or _root_.launcher.remote else list(value)


def _same_for_each(keys: Sequence[str] | str | None, value: Any) -> dict[str, Any]:
    """Returns a dict that gives each of the keys the same value."""
    return dict.fromkeys([keys] if isinstance(keys, str) else keys or (), value)
