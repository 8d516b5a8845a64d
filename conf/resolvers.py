"""The functions that an interpolation such as `${name:...}` can call."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import setup_globals
from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf

from ropeway.conf import hiding, hydra_settings
from ropeway.conf.scheduler import job_variable

_KIND_OF = "ropeway.pipelines.data.readers.text.kind_of"
_KINDS = {"answers": ("messages", "prompt and completion"), "chats": ("messages",)}


def register_resolvers() -> None:
    """Registers Hydra's resolvers, and Ropeway's own beside them."""
    setup_globals()
    OmegaConf.register_new_resolver("hydra", hydra_settings.resolve, replace=True)
    OmegaConf.register_new_resolver("oc.env", hiding.read_variable, replace=True)
    OmegaConf.register_new_resolver("outside_jobs", _outside_jobs, replace=True)
    OmegaConf.register_new_resolver("same_for_each", _same_for_each, replace=True)
    OmegaConf.register_new_resolver("if", _if, replace=True)
    OmegaConf.register_new_resolver("if_data", _if_data, replace=True)


def _outside_jobs(value: Sequence[str], *, _root_: DictConfig) -> list[str] | None:
    """Returns the list, or None inside a scheduled job or with a remote launcher."""
    return None if job_variable() or _root_.launcher.remote else list(value)


def _same_for_each(keys: Sequence[str] | str | None, value: Any) -> dict[str, Any]:
    """Returns a dict that gives each of the keys the same value."""
    return dict.fromkeys([keys] if isinstance(keys, str) else keys or (), value)


def _if(setting: Any, then: Any, otherwise: Any) -> Any:
    """Chooses by whether a setting is on. A path's setting may hold its false as a string."""
    return then if setting and str(setting).lower() != "false" else otherwise


def _if_data(holds: str, then: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """Chooses by whether the first row at `dataset.path` holds "answers", or else "chats"."""
    keys = "path", "encoding", "ignore_columns"
    path, encoding, ignored = (OmegaConf.select(_root_, f"dataset.{key}") for key in keys)
    ignored = (ignored,) if isinstance(ignored, str) else tuple(ignored or ())
    kind = path and get_method(_KIND_OF)(str(path), encoding, ignored)
    return then if kind in _KINDS[holds] else otherwise
