"""Hashes of values, by which caches and stored runs are recognised."""

import hashlib
import json


def digest(value: object) -> str:
    """Returns the SHA-256 of a value's JSON, in hexadecimal, whatever the order of its keys."""
    return sha256(json.dumps(value, sort_keys=True).encode())


def sha256(content: bytes) -> str:
    """Returns the SHA-256 of some bytes, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()
