"""Hashes that tell whether a secret has changed, and from which nobody can guess it.

A plain hash of a short password gives it away to anyone who tries candidates. These hashes have a
key, which lies in `tracking.dir` and never reaches the store.
"""

import hmac
import secrets
from collections.abc import Mapping
from pathlib import Path

from ropeway.conf.credentials import redacted
from ropeway.conf.schema import TrackingConfig
from ropeway.pipelines.system.files import make_shared_folder, shared_lock, write_whole
from ropeway.pipelines.system.hashes import digest

_KEY_FILE = ".hash-key"


def keyed_hash(value: object, tracking: TrackingConfig) -> str:
    """Returns `KEY:HASH` for a value, where KEY tells whether two hashes can be compared."""
    key = _key(tracking.dir)
    return f"{digest(key)[:8]}:{hmac.digest(key.encode(), digest(value).encode(), 'sha256').hex()}"


def are_comparable(*hashes: str) -> bool:
    """Returns whether those of these hashes that have a key all have the same one."""
    return len({each.partition(":")[0] for each in hashes if ":" in each}) < 2


def private_digest(settings: Mapping[str, object], tracking: TrackingConfig) -> str:
    """Returns the digest of settings. Only if some are not stored does it depend on the key."""
    is_public = digest(redacted(dict(settings))) == digest(settings)
    return digest(settings if is_public else keyed_hash(settings, tracking))


def _key(folder: Path) -> str:
    file = folder / _KEY_FILE
    try:
        if not file.exists():
            make_shared_folder(folder, folder)
            with shared_lock(folder / f"{_KEY_FILE}.lock"):
                if not file.exists():
                    write_whole(file, secrets.token_hex(32))
        return file.read_text()
    except OSError:  # no hash then equals another, so the job runs
        return secrets.token_hex(32)
