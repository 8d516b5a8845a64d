"""Prints, as JSON, the public names and config keys of the Ropeway that Python finds first.

`make_fixtures.py` runs this on a release. The tests use its functions to look at today's code.
"""

import ast
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import yaml

import ropeway

ROOT = Path(ropeway.__file__).parent.parent
_BUILT_BY_USERS = [
    f"ropeway.{x}" for x in ("Source", "Examples", "Weighted", "Total", "PerExample")
]
# Users may wrap these groups' targets, so each parameter counts. Of others, those that YAML sets.
_WRAPPED_GROUPS = ("dataset", "model", "optimizer", "schedule")


def resolve(name):
    """Returns what a dotted name stands for, as `from MODULE import NAME` would."""
    module, _, last = name.rpartition(".")
    if not module:
        return __import__(name)
    return getattr(__import__(module, fromlist=[last]), last)


def parameters(function):
    """Returns the parameters of a function or a constructor, without `self`."""
    signature = inspect.signature(function.__init__ if inspect.isclass(function) else function)
    return [each for each in signature.parameters.values() if each.name != "self"]


def attributes(kind):
    """Returns the public fields, properties and methods of a class, and those it sets on `self`."""
    found = set()
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] == "ropeway":
            tree = ast.parse(textwrap.dedent(inspect.getsource(base)))
            found.update(_defined(tree.body[0]))
            found.update(
                node.attr
                for node in ast.walk(tree)
                if isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            )
    return {name for name in found if not name.startswith(("_", "model_config"))} | (
        found & {"__len__", "__getitem__"}
    )


def _defined(block):
    for node in block.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from (x.id for x in ast.walk(target) if isinstance(x, ast.Name))


def _imported_names(text):
    names = set(re.findall(r"\bropeway(?:\.\w+)+", text))
    for module, listed in re.findall(r"from (ropeway[\w.]*) import ([\w, ]+)", text):
        names.update(f"{module}.{name.strip()}" for name in listed.split(","))
    return names


def _signature(function):
    found = parameters(function)
    return {
        "positional": [x.name for x in found if x.kind is x.POSITIONAL_OR_KEYWORD],
        "keyword": [x.name for x in found if x.kind is x.KEYWORD_ONLY],
        "required": [x.name for x in found if x.default is x.empty],
    }


def _flat(tree, prefix=""):
    """Returns the values by their dotted keys, but for those that no override can name."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= _flat(value, f"{prefix}{key}.")
        elif "." not in key:
            flat[prefix + key] = value
    return flat


def _composed(*overrides):
    command = [sys.executable, ROOT / "run.py", "--cfg", "job", *overrides]
    return _flat(yaml.safe_load(subprocess.check_output(command)))


def _settings():
    """Returns the shared keys with their defaults, and each option's own."""
    shared = _flat(yaml.safe_load((ROOT / "conf/config.yaml").read_text()))
    del shared["defaults"]
    options = {}
    for file in sorted(ROOT.glob("conf/*/*.yaml")):
        group = file.parent.name
        choice = f"{group}={file.stem}"
        own = _flat(yaml.safe_load(file.read_text()))
        options[choice] = {
            key: value
            for key, value in _composed(choice).items()
            if (key in own if group == "experiment" else key.startswith(f"{group}."))
            and key not in shared
        }
    return shared, options


def _targets(options):
    """Returns each `_target_` of the shipped YAML, with the parameters that it must keep."""
    found = {}
    for file in sorted(ROOT.glob("conf/**/*.yaml")):
        group = file.parent.name
        keys = {key.split(".")[1] for key in options.get(f"{group}={file.stem}", ()) if "." in key}
        for name in re.findall(r"(?m)^[^#\n]*_target_: ([\w.]+)", file.read_text()):
            named = [x.name for x in parameters(pkgutil.resolve_name(name))]
            kept = [x for x in named if group in _WRAPPED_GROUPS or x in keys]
            found[name] = sorted({*found.get(name, ()), *kept})
    return found


def record():
    """Returns what the manual and the examples show, which the tests hold later code to."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")]
    examples = [*ROOT.glob("examples/**/*.py"), *ROOT.glob("examples/**/*.yaml")]
    prose = "\n".join(file.read_text() for file in pages)
    imported = _imported_names("\n".join([prose, *(file.read_text() for file in examples)]))
    imported.update(f"ropeway.{name}" for name in ropeway.__all__)
    words = {*re.findall(r"\w+", prose), "__len__", "__getitem__"}
    classes = [name for name in imported if inspect.isclass(resolve(name))]
    members = {name: sorted(attributes(resolve(name)) & words) for name in classes}
    signatures = {
        name: _signature(resolve(name))
        for name in imported
        if inspect.isfunction(resolve(name)) or name in _BUILT_BY_USERS
    }
    methods = {
        f"{name}:{member}": _signature(method)
        for name in members
        for member in members[name]
        if inspect.isroutine(method := getattr(resolve(name), member, None))
        and callable(method)  # which a cached property is not
    }
    shared, options = _settings()
    return {
        "names": sorted(imported),
        "attributes": members,
        "signatures": signatures | methods,
        "targets": _targets(options),
        "shared_settings": shared,
        "options": options,
    }


if __name__ == "__main__":
    print(json.dumps(record(), indent=1, sort_keys=True))
