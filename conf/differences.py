"""How a stored config differs from the one that some overrides compose today."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf

from ropeway.conf.composer import Composer
from ropeway.conf.credentials import each_text, redacted
from ropeway.conf.nested import flattened, is_within
from ropeway.conf.overrides import as_line, escaped, key_of

ABSENT = "(none)"
_BASE_CONFIG = Path(__file__).with_name("config.yaml")
# These keys say where a run was recorded and started, or follow from a group's option.
_LEFT_OUT = ("tracking", "sweep", "launcher", "pipeline.stages", "device.fallback")


class Difference(NamedTuple):
    """A group or a setting whose stored value is not the composed one."""

    key: str
    stored: Any
    composed: Any
    override: str  # the override that restores the stored value


def differences(
    composer: Composer,
    overrides: Sequence[str],
    stored: Mapping[str, Any],
    choices: Mapping[str, str],
) -> list[Difference]:
    """Returns where a stored config differs from the one that `overrides` compose.

    Groups with another option come first. Settings follow, compared under the stored options.
    """
    chosen = composer.tree(overrides).choices
    found = [
        Difference(group, x, chosen.get(group, ABSENT), f"{group}={x}")
        for group, x in choices.items()
        if chosen.get(group) != x and not is_within(group, *_LEFT_OUT)
    ]
    regrouped = {x.key for x in found}
    lines = [x for x in overrides if key_of(x) not in regrouped] + [x.override for x in found]
    stored_values = flattened(dict(stored))
    required = OmegaConf.missing_keys(composer.tree(lines).settings) & stored_values.keys()
    found += [_setting(key, stored_values[key], ABSENT, "") for key in sorted(required)]
    job = composer.job([*lines, *(x.override for x in found if x.key in required)])
    now = flattened(redacted(job.config.model_dump(mode="json")))
    for key, value in stored_values.items():
        if not is_within(key, *_LEFT_OUT) and value != now.get(key, ABSENT) and value != {}:
            found.append(_setting(key, value, now.get(key, ABSENT), "" if key in now else "++"))
    # A key that only a newer Ropeway has, or that is unset, changes nothing.
    base = flattened(yaml.safe_load(_BASE_CONFIG.read_text()))
    is_set = (key for key, value in now.items() if key not in base and value not in (None, {}))
    added = (_first_absent(key, stored) for key in is_set)
    for key in dict.fromkeys(filter(None, added)):
        if not is_within(key, *_LEFT_OUT):
            found.append(Difference(key, ABSENT, now.get(key, "{...}"), f"~{key}"))
    return found


def _first_absent(key: str, config: object) -> str | None:
    """Returns the shortest prefix of a dotted key that a nested config lacks.

    It returns None if the config has the key, or lacks the whole top-level section.
    """
    for depth, name in enumerate(names := key.split(".")):
        if not isinstance(config, Mapping):
            return None
        if name not in config:
            return ".".join(names[: depth + 1]) if depth else None
        config = config[name]
    return None


def _setting(key: str, stored: object, composed: object, prefix: str) -> Difference:
    has_reference = "${oc.env:" in str(stored)  # left unescaped, so that it is read again
    line = as_line(prefix + key, stored if has_reference else each_text(escaped, stored))
    return Difference(key, stored, composed, line)
