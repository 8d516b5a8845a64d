"""Hashes of values, by which caches and stored runs are recognised."""

import hashlib
import json


def digest(value: object) -> str:
    """Returns the SHA-256 of a value's JSON, in hexadecimal, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
