"""Commands that are printed for the user to paste."""

import shlex

from ropeway.conf.composer import Composer
from ropeway.conf.schema import TrackingConfig
from ropeway.conf.uris import without_credentials
from ropeway.pipelines import terminal


def store_command(words: str, tracking: TrackingConfig) -> str:
    """A subcommand, with the overrides that it needs to find this store."""
    default = Composer().tracking([])
    changed = [key for key in ("uri", "dir") if getattr(tracking, key) != getattr(default, key)]
    overrides = [without_credentials(f"tracking.{key}={getattr(tracking, key)}") for key in changed]
    return " ".join([terminal.command(), words, *map(shlex.quote, overrides)])
