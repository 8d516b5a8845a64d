"""Prints api.md, from the docstrings of the names that `ropeway` exports."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import ropeway

SECTIONS = {
    "Running and loading": "run sweep runs load Result TrainedModel UserError RunFailed",
    "Your own data": "Source Examples",
    "Your own task": "Task gather Weighted Total PerExample Evaluation Dataset Split",
    "Callbacks": "Run Event Logged Validated Advanced Settled",
    "Your own stage": "Experiment DatasetConfig load_dataset",
}
_WITH_METHODS = ("TrainedModel", "Task", "Split", "Run")


def parameters(function: Any) -> str:
    """The parameters with their defaults, and without annotations."""
    signature = inspect.signature(function)
    bare = [
        x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def as_markdown(docstring: str) -> Iterator[str]:
    for block in re.split(r"\n\n(?=\S)", docstring):
        heading, _, body = block.partition(":\n    ")
        body = textwrap.dedent(f"    {body}")
        if heading == "Example":
            yield f"```pycon\n{body}\n```\n"
        elif re.match(r"\*{0,2}\w+: ", body):
            items = [x.partition(": ") for x in re.split(r"\n(?=\S)", body)]
            yield f"{heading}:\n"
            yield "".join(f"- `{name}`: {' '.join(text.split())}\n" for name, _, text in items)
        else:
            yield f"{heading}: {' '.join(body.split())}\n" if body.strip() else f"{block}\n"


def described(name: str) -> Iterator[str]:
    thing = getattr(ropeway, name)
    if name == "Event":
        yield "### Event\n\nThe type of what a callback is given: any of the four below.\n"
        return
    shown = parameters(thing) if inspect.isfunction(thing) else ""
    yield f"### `{name}{shown}`\n"
    yield from as_markdown(inspect.cleandoc(thing.__doc__))
    for member, value in vars(thing).items() if name in _WITH_METHODS else ():
        if not member.startswith("_") and hasattr(value, "__get__") and value.__doc__:
            method = getattr(thing, member)
            yield f"#### `{name}.{member}{parameters(method) if callable(method) else ''}`\n"
            yield from as_markdown(inspect.cleandoc(value.__doc__))


def lines() -> Iterator[str]:
    names = " ".join(SECTIONS.values()).split()
    assert sorted(names) == sorted(ropeway.__all__), "Give each public name a section."
    yield "# The Python API\n"
    yield "These are the names of `import ropeway`. [Python and notebooks](python.md) shows them in"
    yield "use. `make docs` writes this page from their docstrings, and the tests run the examples."
    yield "\nThe examples assume that `ropeway`, `jax`, `jnp` and `np` are imported."
    yield "`experiment` and `run` are what a stage gets by default, `data` is that experiment's"
    yield "`Dataset`, and `result` is from the first example.\n"
    for heading, section in SECTIONS.items():
        yield f"## {heading}\n"
        for name in section.split():
            yield from described(name)


if __name__ == "__main__":
    print("\n".join(lines()).rstrip())
