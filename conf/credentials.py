"""Keeping passwords and tokens out of what is printed and stored."""

import os
import re
from typing import Any

_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:@]*:[^\s'\"]*|[^/\s]+)@")
_SECRET_WORD = r"SECRET|TOKEN|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY|SIGNATURE"
_SECRET_PARAMETER = re.compile(
    rf"([?&][\w-]*(?:{_SECRET_WORD}|pwd)[\w-]*=)[^&\s'\"]+", re.IGNORECASE
)
_SHORTEST_SECRET = 8  # anything shorter would be found inside innocent text

ENVIRONMENT_REFERENCE = r"\$\{oc\.env:\w+\}"


def without_credentials(text: str) -> str:
    """Without the user, password and secret parameters of any URI."""
    return _SECRET_PARAMETER.sub(r"\1REDACTED", _USER_INFO.sub("", text))


def redacted(value: Any) -> Any:
    """Text or a tree of it, also without the secrets of the environment.

    Each becomes a reference to its variable, so that a stored config can still be resumed.
    """
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if (
            len(secret) >= _SHORTEST_SECRET
            and secret in value
            and re.search(_SECRET_WORD, name.upper())
        ):
            value = value.replace(secret, f"${{oc.env:{name}}}")
    return without_credentials(value)
