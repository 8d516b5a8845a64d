"""Keeping passwords and tokens out of what is printed and stored."""

import os
import re
from collections.abc import Callable
from typing import Any

_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:@]*:[^\s'\"]*|[^/\s]+)@")
_SECRET_WORD = r"SECRET|TOKEN|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY|SIGNATURE"
_SECRET_PARAMETER = re.compile(
    rf"([?&][\w-]*(?:{_SECRET_WORD}|pwd)[\w-]*=)[^&\s'\"]+", re.IGNORECASE
)
_SHORTEST_SECRET = 8  # anything shorter would be found inside innocent text


def without_credentials(text: str) -> str:
    """Returns the text without the user, password and secret parameters of any URI in it."""
    return _SECRET_PARAMETER.sub(r"\1REDACTED", _USER_INFO.sub("", text))


def redacted(value: Any) -> Any:
    """Returns text, or a tree of it, without URI credentials or the environment's secrets.

    Each secret becomes a reference to its variable, so that what is stored can still be used.
    """

    def of_text(text: str) -> str:
        for name, secret in os.environ.items():
            if len(secret) >= _SHORTEST_SECRET and secret in text and is_secret(name):
                text = text.replace(secret, f"${{oc.env:{name}}}")
        return without_credentials(text)

    return each_text(of_text, value)


def restored(value: Any) -> Any:
    """Puts this environment's secrets back where `redacted` left references to them."""

    def secret(match: re.Match[str]) -> str:
        return os.environ.get(match[1], match[0]) if is_secret(match[1]) else match[0]

    return each_text(lambda text: re.sub(r"\$\{oc\.env:(\w+)\}", secret, text), value)


def is_secret(variable: str) -> bool:
    """Returns whether an environment variable's name says that it holds a secret."""
    return bool(re.search(_SECRET_WORD, variable.upper()))


def each_text(change: Callable[[str], str], value: Any) -> Any:
    """Applies `change` to every string in nested dicts and lists. Tuples become lists."""
    if isinstance(value, dict):
        return {key: each_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [each_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
