"""Finding the texts in a composed config that come from the environment, or are secrets."""

import functools
import operator
import os
import re
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.resolvers import oc

from ropeway.conf import credentials
from ropeway.conf.credentials import REFERENCE, TYPED_PREFIX, Hidden, is_secret, reference
from ropeway.conf.nested import Place, is_users_target, leaves, targets_in

_VALUE = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false|null|", re.IGNORECASE)
_NAME = re.compile(r"[A-Za-z_]{1,20}\d{0,3}")  # such as `resnet18`, which other text may hold too
_MARK = re.compile(r"ropewayvariable([0-9a-f]+)x")  # plain enough to pass through `oc.decode`
_NAMES_THE_RUN = ("tags", "note", "run_name", "experiment")  # in tracking: these are to be shown
# While a setting is traced: the variables that it has read.
_traced: ContextVar[list[str] | None] = ContextVar("traced", default=None)


def read_variable(name: str, *default: object) -> str | None:
    """Resolves `${oc.env:NAME}`, or gives a mark in its place while `hidden_in` traces it."""
    if (traced := _traced.get()) is not None and name in os.environ:
        traced.append(name)
        return f"ropewayvariable{name.encode().hex()}x"
    return oc.env(name, *default)


def with_passwords_as_text(value: Any, name: str = "") -> Any:
    """Returns settings in which a password of digits is a text, so that it is hidden as one."""
    if isinstance(value, dict):
        return {key: with_passwords_as_text(item, str(key)) for key, item in value.items()}
    is_password = type(value) is int and name.lower().endswith(("password", "passwd", "api_key"))
    return str(value) if is_password else value


def hidden_in(tree: DictConfig, resolved: dict[str, Any], checked: dict[str, Any]) -> Hidden:
    """Returns what must not be stored of a config, given it before and after the schema's check."""
    hidden, final = Hidden(), dict(leaves(checked))
    written = dict(leaves(OmegaConf.to_container(tree)))
    for variable, secret in credentials.secret_variables().items():
        if any(secret in str(x) for x in final.values()):  # a remote worker must know it too
            hidden.variables[variable] = secret
    for place, given in leaves(resolved):
        name, value = _name_of(place), final.get(place, final.get((*place, 0)))
        if not isinstance(value, str) or name == "_target_":
            continue
        given, is_plain = str(given), "${" not in str(written.get(place, "${"))
        stored = credentials.stored_form(name, given)  # as an earlier run or the pipeline had it
        if stored == given or TYPED_PREFIX in stored:
            stored = given if is_plain else _with_references(tree, place, given, hidden)
        if stored == given or (place[0] == "tracking" and place[1] in _NAMES_THE_RUN):
            stored = value
        elif value != given and Path(value).is_absolute() and not given.startswith(("/", "~")):
            stored = f"{Path.cwd()}/{stored}"  # a relative path means the same from any folder
        _note_variables(place, stored, checked, hidden)
        if place != ("tracking", "uri"):  # which no later command takes from a stored config
            stored = _without_typed_secrets(place, stored, hidden)
        if stored != value:
            hidden.settings[name, value] = hidden.settings[name, given] = stored
    return hidden


def _note_variables(place: Place, stored: str, config: dict[str, Any], hidden: Hidden) -> None:
    """Records the variables that a setting refers to, and which of them may hold secrets."""
    name, targets = _name_of(place), targets_in(config[str(place[0])])
    is_for_users_code = name != "pretrained" and any(map(is_users_target, targets))
    for variable in filter(os.environ.__contains__, REFERENCE.findall(stored)):
        text = hidden.variables[variable] = os.environ[variable]
        if is_secret(variable, text) or is_secret(name, text):
            hidden.secrets[text] = variable
        elif is_for_users_code and not _NAME.fullmatch(text):
            hidden.opaque[text] = variable


def _name_of(place: Place) -> str:
    return next(x for x in reversed(place) if isinstance(x, str)).rpartition(".")[2]


def _with_references(tree: DictConfig, place: Place, given: str, hidden: Hidden) -> str:
    """Returns a setting's text with a reference for each piece that a variable gave."""
    traced: list[str] = []
    token = _traced.set(traced)
    try:
        marked: Any = functools.reduce(operator.getitem, place, cast(Any, tree))
    except Exception:  # a resolver computes with the value, and may raise anything for a mark
        marked = None
    finally:
        _traced.reset(token)

    def value_of(mark: re.Match[str]) -> str:
        return os.environ[bytes.fromhex(mark[1]).decode()]

    def stored(mark: re.Match[str]) -> str:
        variable, text = bytes.fromhex(mark[1]).decode(), value_of(mark)
        is_hidden = is_secret(variable, text) or is_secret(_name_of(place), text)
        return text if _VALUE.fullmatch(text) and not is_hidden else reference(variable)

    if isinstance(marked, str) and _MARK.sub(value_of, marked) == given:
        return _MARK.sub(stored, marked)
    # No reference can stand for what a resolver has made of a variable.
    return _as_typed_secret(place, given, hidden) if traced and place[0] != "tracking" else given


def _without_typed_secrets(place: Place, text: str, hidden: Hidden) -> str:
    """Returns a text with a reference for each secret that stands in it, and records those."""
    referred = functools.partial(_as_typed_secret, place, hidden=hidden)
    known = {secret: name for name, secret in credentials.secret_variables().items()}
    if is_secret(_name_of(place), text) and not REFERENCE.search(text) and not _is_a_path(text):
        is_known = text in known and not known[text].startswith(TYPED_PREFIX)
        hidden.variables.update({known[text]: text} if is_known else {})
        return reference(known[text]) if is_known else referred(text)
    for pattern in credentials.IN_URIS:
        text = credentials.replace_secrets(pattern, text, referred)
    return text


def _is_a_path(text: str) -> bool:
    return "/" in text and os.path.exists(text)  # noqa: PTH110 (any text is safe to ask about)


def _as_typed_secret(place: Place, secret: str, hidden: Hidden) -> str:
    """Gives a secret a variable that is named after its setting, and returns its reference."""
    variable = TYPED_PREFIX + re.sub(r"[^A-Z0-9]+", "_", "_".join(map(str, place)).upper())
    while hidden.variables.get(variable, secret) != secret:  # a URL may hold several
        variable += "_2"
    hidden.variables[variable], hidden.secrets[secret] = secret, variable
    return reference(variable)
