"""A script that prints this Python's versions as JSON on its last line.

Given a card's number, it also queries the NPUs.
"""

from __future__ import annotations

import json
import platform
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any


def facts(card: int | None) -> dict[str, Any]:
    """Returns this Python's versions, or what it is missing.

    Given a card, it also returns the number of visible cards and the chip's name.
    """
    versions = {"mindspore_python": platform.python_version()}
    for package, name in ("mindspore", "mindspore"), ("numpy", "mindspore_numpy"):
        try:
            versions[name] = metadata.version(package)
        except metadata.PackageNotFoundError:
            return {"missing": package}
    if card is None:
        return {"versions": versions}

    import mindspore as ms

    if not ms.device_context.ascend.is_available():
        return {"missing": "CANN"}
    count = ms.device_context.ascend.device_count()
    ms.set_device("Ascend", card)
    chip = "Ascend"
    with suppress(AttributeError):  # it is marked for removal, and has no successor
        chip = ms.hal.get_device_name(card)
    return {"versions": versions, "count": count, "chip": chip}


if __name__ == "__main__":
    print("\n" + json.dumps(facts(int(sys.argv[1]) if sys.argv[1:] else None)))
