"""The functions that an interpolation such as `${name:...}` can call."""

from collections.abc import Sequence

from omegaconf import DictConfig, OmegaConf

from ropeway.conf import advice, hiding, hydra_settings
from ropeway.conf.scheduler import job_variable


def register_resolvers() -> None:
    """Registers Ropeway's resolvers. The first two replace Hydra's and OmegaConf's own."""
    OmegaConf.register_new_resolver("hydra", hydra_settings.resolve, replace=True)
    OmegaConf.register_new_resolver("oc.env", hiding.read_variable, replace=True)
    OmegaConf.register_new_resolver("outside_jobs", _outside_jobs, replace=True)
    OmegaConf.register_new_resolver("same_for_each", _same_for_each, replace=True)
    OmegaConf.register_new_resolver("if", _if, replace=True)
    OmegaConf.register_new_resolver("if_data", advice.if_data, replace=True)


def _outside_jobs(value: Sequence[str], *, _root_: DictConfig) -> list[str] | None:
    """Returns the list, or None inside a scheduled job or with a remote launcher."""
    return None if job_variable() or _root_.launcher.remote else list(value)


def _same_for_each(keys: Sequence[str] | str | None, value: object) -> dict[str, object]:
    """Returns a dict that gives each of the keys the same value."""
    return dict.fromkeys([keys] if isinstance(keys, str) else keys or (), value)


def _if(setting: object, then: object, otherwise: object) -> object:
    """Chooses by whether a setting is on. A path's setting may hold its false as a string."""
    return then if setting and str(setting).lower() != "false" else otherwise
