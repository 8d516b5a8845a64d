"""Notices a callback that changes the task, which the compiled step would never see."""

import inspect
import sys
from collections.abc import Mapping

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.fingerprint import step_fingerprint, traced_again
from ropeway.pipelines.training.events import Event, Settled, Validated

_MOST_COMPARED = 1000  # items of a list or a dict


class TaskGuard:
    """A callback that stops the run once an attribute that the step depends on has changed."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly, self._compiled = assembly, step_fingerprint(assembly)
        self._known, self._harmless = self._values(), set[str]()

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Settled | Validated):  # a look takes as long as a small step
            return
        values = self._values()
        changed = {k for k, x in values.items() if x != self._known.get(k)} - self._harmless
        if changed and traced_again(self._assembly) != self._compiled:
            raise UserError(
                f"{', '.join(sorted(changed))} changed during training, which has no effect on the "
                "compiled step. Let `losses` take `step`, and compute the value from that."
            )
        self._harmless |= changed

    def _values(self) -> dict[str, object]:
        """Returns what identifies each attribute of the task, its class and its module."""
        task = self._assembly.task
        module = sys.modules.get(type(task).__module__)
        found = {}
        for owner in *filter(None, [module]), *reversed(type(task).__mro__), task:
            prefix = type(task).__module__ if owner is module else type(task).__name__
            for name, value in vars(owner).items():
                if not name.startswith("__"):
                    found[f"{prefix}.{name}"] = _identity(value)
        return found


def _identity(value: object, depth: int = 2) -> object:
    """Returns a plain value itself, and any other with the identities of its parts."""
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    is_code = inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value)
    if is_code or not depth or len(parts) > _MOST_COMPARED:
        return id(value)
    items = parts.values() if isinstance(parts, Mapping) else parts
    return id(value), [_identity(x, depth - 1) for x in items]
