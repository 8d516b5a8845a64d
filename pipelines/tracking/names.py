"""Run names that tell runs apart by what was overridden."""

import re
from collections.abc import Iterable, Mapping

from ropeway.conf.credentials import TYPED_PREFIX, redacted

_MAX_LENGTH = 100
_NOT_THE_EXPERIMENT = ("tracking", "hydra", "launcher", "sweep")


def run_name(
    lead: Iterable[str], overrides: Iterable[str], choices: Mapping[str, str], id_: str
) -> str:
    """Returns a run's name, made from its overrides, such as `lenet5-digits-lr_0.003-9f3a`.

    The name starts with the words in `lead`. It ends with the end of the id, which tells repeats
    apart.
    """
    words = list(lead)
    for line in redacted(list(overrides)):
        key, _, value = line.lstrip("+~").partition("=")
        if key.split(".")[0] in _NOT_THE_EXPERIMENT or TYPED_PREFIX in value:
            continue
        value = value.strip("'\"").rstrip("/").rpartition("/")[2]
        if re.fullmatch(r"[0-9a-f]{32}", value) or key == "from_run":  # a run's id
            value = value[:8]
        is_self_evident = key in choices and key != "parallel"
        word = value if is_self_evident else f"{key.rpartition('.')[2]}_{value}"
        if word not in words:
            words.append(word)
    safe = (re.sub(r"[^A-Za-z0-9._-]+", "_", word).strip("_") for word in words)
    return "-".join(filter(None, ["-".join(safe)[:_MAX_LENGTH].strip("-."), id_[-4:]]))
