"""Keeping secrets, and the texts that settings take from the environment, out of what is stored.

Each is stored as a reference, `${oc.env:NAME}`, from which a later command reads it again. A secret
that was typed gets a variable of its own, so that there is one way to give any of them back.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ropeway.errors import UserError

TYPED_PREFIX = "ROPEWAY_SECRET_"  # of the variables that stand for secrets which were typed
REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+)\}")

# In Azure's schemes, such as abfss, what stands before the @ is a container's name.
_USER_INFO = r"(?<=://)(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)"
_USER_INFO += r"(?P<secret>[^/\s:@]*:[^\s'\"]*|[^/\s]+)@"
_PARAMETER_NAMES = (
    r"[\w-]*(?:secret|token(?!s|izer)|passw|pwd|api_?key|access_key|signature|credential)[\w-]*"
)
_PARAMETER = rf"[?&](?:{_PARAMETER_NAMES}|sig|key)=(?P<secret>[^&\s'\"]+)"
_CONNECTION = r"(?:(?<=;)|(?<=\w )(?=password=\w))(?:password|pwd|\w+key)=(?P<secret>[^;\s'\"]+)"
IN_URIS = tuple(re.compile(x, re.IGNORECASE) for x in (_USER_INFO, _PARAMETER, _CONNECTION))

# These match a name as lower-case words, each after an underscore.
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|_secrets?(_|$)|(api|access|private|account|secret|license)_?key"
    r"|_(credentials?|auth|authorization|webhook|webhook_url)$|._pwd$"
    r"|(^|_db|_user|sql|_smtp|_ftp|_proxy|_admin|_redis|_mongo|_pg|_postgres)_pass$"
)
_TOKEN_NAME = re.compile(r"(token|signature)(_|$)")
_LOGIN_TOKEN = re.compile(r"(^|hf|api|auth|access|bearer|session|refresh|bot|hub)_?token$", re.I)
_INNOCENT_NAME = re.compile(
    r"_(file|path|dir|folder|name|column|columns|env|type|mode|length|size|count|limit)$"
    r"|_(pad|bos|eos|unk|sep|cls|mask|start|end|stop|class|special|image|max|per)_token"
)
_ASSIGNED = r"(?P<name>[\w.-]+)['\"\]]*\s*(?::[\w .,|\[\]]+=|[:=])\s*[rb]?"
# A quote before a space or a bracket is more likely the end of a string, as in `input("Key: ")`.
_IN_CODE = re.compile(rf"{_ASSIGNED}(['\"])(?P<secret>[^\s'\"),+][^'\"\n]*)\2")
_ISSUED = re.compile(
    r"\b(?P<secret>(?:hf_|gh[po]_|glpat-|sk-|xox[bp]-|AKIA)(?=[\w-]*[A-Z\d])[\w-]{16,})"
)
_AS_DEFAULT = re.compile(
    r"""(?:getenv\(|environ\.get\(|oc\.env:)['"]?(?P<name>\w+)['"]?,\s*['"]?"""
    r"""(?P<secret>(?<=['"])[^'"\n]+|[^'"\s(){}]+(?=\}))"""
)
_IN_YAML = re.compile(r"(?P<name>[\w.-]+): +(?P<secret>(?!null\b)[^\s'\"\[{#$?][^\s,}]*)")
_COMMON_WORDS = ("password", "postgres", "changeme", "disabled", "training", "anonymous")


@dataclass(frozen=True)
class Hidden:
    """The texts in a job's settings that are not stored. The job carries them to its worker."""

    # By a setting's last name and its value: the text that is stored in place of that value.
    settings: dict[tuple[str, str], str] = field(default_factory=dict, repr=False)
    # The value of each variable that those texts refer to.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    # The variable of each secret, and of each text that may be one.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    opaque: dict[str, str] = field(default_factory=dict, repr=False)

    def remember(self) -> None:
        """Makes `redacted` know these texts, for as long as this process lives."""
        for key, stored in self.settings.items():
            _settings[key] = stored, {x: self.variables[x] for x in _set(stored, self.variables)}
        _secrets.update(self.secrets)
        _opaque.update(self.opaque)


# What the process has seen, since a secret can turn up in any text, far from its setting.
_settings: dict[tuple[str, str], tuple[str, dict[str, str]]] = {}
_secrets: dict[str, str] = {}
_opaque: dict[str, str] = {}


def reference(variable: str) -> str:
    """Returns the text that stands for a variable's value."""
    return f"${{oc.env:{variable}}}"


def is_secret(name: str, value: str) -> bool:
    """Returns whether the name of a variable or a setting says that this value is a secret."""
    if (kind := _kind_of(name)) == "token":  # which may as well be one of a vocabulary
        is_for_a_login = name.isupper() or _LOGIN_TOKEN.search(name) or re.search(r"\d", value)
        return bool(is_for_a_login) and len(value) >= 8 and not re.fullmatch(r"<.*>|\[.*\]", value)
    return kind == "secret" and value.lower() not in ("", "none", "null", "true", "false")


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> str:
    words = re.sub(r"^|(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name.rpartition(".")[2]).lower()
    if _INNOCENT_NAME.search(words):
        return "innocent"
    if _SECRET_NAME.search(words):
        return "secret"
    is_token = _TOKEN_NAME.search(words) if name.isupper() else words.endswith("token")
    return "token" if is_token else "innocent"


def secret_variables() -> dict[str, str]:
    """Returns the environment's variables whose names say that they hold secrets."""
    named = (name for name in list(os.environ) if _kind_of(name) != "innocent")
    return {name: x for name in named if is_secret(name, x := os.environ.get(name, ""))}


def stored_form(name: str, value: str) -> str:
    """Returns what is stored for this value of the setting with this last name."""
    stored, variables = _settings.get((name, value), (value, {}))
    is_current = (x.startswith(TYPED_PREFIX) or os.getenv(x) == variables[x] for x in variables)
    return stored if all(is_current) else value


def without_credentials(text: str) -> str:
    """Returns the text without the user, password and secret parameters of any URI in it."""
    user_info, *parameters = IN_URIS
    text = user_info.sub(lambda found: "" if _is_literal_user(found) else found[0], text)
    for pattern in parameters:
        text = replace_secrets(pattern, text, lambda _: "REDACTED")
    return text


def _is_literal_user(found: re.Match[str]) -> bool:
    return not re.fullmatch(rf"([^:]*:|{REFERENCE.pattern}:)?{REFERENCE.pattern}", found["secret"])


def replace_secrets(pattern: re.Pattern[str], text: str, new: Callable[[str], str]) -> str:
    """Replaces the group `secret` of each match by what `new` makes of it. References stay."""

    def replaced(found: re.Match[str]) -> str:
        secret, (start, end) = found["secret"], found.span("secret")
        is_innocent = "name" in found.re.groupindex and not is_secret(found["name"], secret)
        if is_innocent or not _is_literal_user(found):
            return found[0]
        return text[found.start() : start] + new(secret) + text[end : found.end()]

    return pattern.sub(replaced, text)


def redacted(value: Any, name: str = "") -> Any:
    """Returns text, or a tree of it, as it may be stored or printed. `name` is its setting's key.

    A setting's text from the environment becomes its reference there alone, as the same text may be
    innocent elsewhere. A secret becomes its reference wherever it can be told from other text.
    """
    secrets = _secrets | {x: variable for variable, x in secret_variables().items()}
    secrets = {text: reference(x) for text, x in secrets.items() if _stands_out(text)}
    typed = {key: x for key, (x, _) in list(_settings.items()) if TYPED_PREFIX in x}

    def of_text(name: str, text: str) -> str:
        text = stored_form(name, text)
        for (key, secret), stored in typed.items():  # in an override, where it may be a short one
            if secret in text:
                before = rf"(?<!\w){re.escape(key)}[=:](?:\S*,)?[\\'\"]*"
                pattern = re.compile(rf"{before}(?P<secret>{re.escape(secret)})(?![\w.-])")
                text = replace_secrets(pattern, text, lambda _: stored)  # noqa: B023 (used at once)
        return without_credentials(_replaced(text, secrets))

    return _each_setting(of_text, value, name.rpartition(".")[2])


def redacted_error(text: str) -> str:
    """Redacts an error's text, which may also quote any text that the user's code was given."""
    given = {x: reference(variable) for x, variable in _opaque.items() if _stands_out(x)}
    return _replaced(redacted(text), given)


def redacted_source(text: str, *, is_yaml: bool = False) -> str:
    """Returns source code, or a diff of it, with REDACTED for each secret that is recognised."""

    def unless_computed(secret: str) -> str:
        return secret if re.search(r"\{\w*\}|\{\w+[.\[(]|%s|%\(", secret) else "REDACTED"

    known = [*_secrets, *secret_variables().values()]
    text = _replaced(text, dict.fromkeys(filter(_stands_out, known), "REDACTED"))
    for pattern in *IN_URIS, _IN_CODE, _ISSUED, _AS_DEFAULT, *([_IN_YAML] if is_yaml else []):
        text = replace_secrets(pattern, text, unless_computed)
    return text


def _stands_out(secret: str) -> bool:
    """Returns whether a text is too unusual to occur by chance, and is not the path of a file."""
    is_plain = secret.isalpha() or not re.search(r"[^\d.,-]", secret)
    is_long = len(secret) >= (8 if is_plain else 6) and secret.lower() not in _COMMON_WORDS
    return is_long and not (secret.startswith("/") and os.path.exists(secret))  # noqa: PTH110


def _replaced(text: str, secrets: Mapping[str, str]) -> str:
    """Replaces secrets outside references, and the shorter ones only where they are whole words."""
    if not (found := sorted((x for x in secrets if x in text), key=len, reverse=True)):
        return text
    words = (
        re.escape(x) if len(x) >= 12 else rf"(?<![^\W_]){re.escape(x)}(?![^\W_])" for x in found
    )
    return re.sub("|".join([REFERENCE.pattern, *words]), lambda x: secrets.get(x[0], x[0]), text)


def restored(value: Any) -> Any:
    """Puts this environment's values in place of the references that `redacted` left.

    A reference to a variable that is not set stays, as the job may not need that setting.
    `require_restored` refuses it where it is needed.
    """

    def of_text(name: str, stored: str) -> str:
        if not (variables := {x: os.environ[x] for x in _set(stored, os.environ)}):
            return stored
        text = REFERENCE.sub(lambda found: variables.get(found[1], found[0]), stored)
        # A relative path was stored below the working folder, and may be absolute this time.
        folder, _, rest = stored.partition("/${")
        alone = text.removeprefix(f"{folder}/")
        if rest and folder.startswith("/") and alone.startswith("/") and not os.path.lexists(text):
            text = alone
        Hidden({(name, text): stored}, variables).remember()
        return text

    return _each_setting(of_text, value, "")


def require_restored(key: str, value: object) -> None:
    """Refuses a setting that refers to a variable which is not set."""
    for variable in (x for x in REFERENCE.findall(str(value)) if x not in os.environ):
        cause = "holds a secret, which the run did not store"
        if not variable.startswith(TYPED_PREFIX):
            cause = "was read from the environment, and the run stored only the variable's name"
        raise UserError(f"{key}={value} {cause}. Give it again with `export {variable}=...`.")


def _set(text: str, variables: Mapping[str, str]) -> list[str]:
    """Returns those of the variables that a text refers to."""
    return [name for name in REFERENCE.findall(text) if name in variables]


def each_text(change: Callable[[str], str], value: Any) -> Any:
    """Applies `change` to every string in nested dicts and lists. Tuples become lists."""
    return _each_setting(lambda _, text: change(text), value, "")


def _each_setting(change: Callable[[str, str], str], value: Any, name: str) -> Any:
    """As `each_text`, but `change` is first given the last name of the key above the string."""
    if isinstance(value, dict):
        return {k: _each_setting(change, x, str(k).rpartition(".")[2]) for k, x in value.items()}
    if isinstance(value, list | tuple):
        return [_each_setting(change, item, name) for item in value]
    return change(name, value) if isinstance(value, str) else value
