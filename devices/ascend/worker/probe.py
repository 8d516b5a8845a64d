"""Prints, as JSON on the last line, what this Python has. With an argument, it asks the NPUs."""

from __future__ import annotations

import json
import platform
import sys
from importlib import metadata
from typing import Any


def facts(ask_npus: bool) -> dict[str, Any]:
    versions = {"mindspore_python": platform.python_version()}
    for package, name in ("mindspore", "mindspore"), ("numpy", "mindspore_numpy"):
        try:
            versions[name] = metadata.version(package)
        except metadata.PackageNotFoundError:
            return {"missing": package}
    if not ask_npus:
        return {"versions": versions}

    import mindspore as ms

    if not ms.device_context.ascend.is_available():
        return {"missing": "CANN"}
    count = ms.device_context.ascend.device_count()
    ms.set_device("Ascend", int(sys.argv[1]))
    return {"versions": versions, "count": count, "chip": ms.hal.get_device_name(int(sys.argv[1]))}


if __name__ == "__main__":
    print("\n" + json.dumps(facts(len(sys.argv) > 1)))
