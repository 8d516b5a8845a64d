"""Arguments by name: a component is given those values on offer for which it has a parameter.

Every reader, model, task, optimizer, schedule, callback and stage gets its arguments in this way.
docs/own-code.md has the table of what each is offered.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ropeway.errors import UserError

Result = TypeVar("Result")


def parameters_of(target: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Returns the parameters of a function or of a class's constructor, by name."""
    # A metaclass, such as Flax's, hides a class's real parameters behind (*args, **kwargs).
    function = functools.partial(target.__init__, None) if inspect.isclass(target) else target
    try:
        return inspect.signature(function, eval_str=True).parameters
    except Exception:  # annotations that only a type checker or a person can read
        return inspect.signature(function).parameters


def taken(target: Callable[..., object], offered: Mapping[str, object]) -> dict[str, Any]:
    """Returns those of the offered values that a function or a class names."""
    named = parameters_of(target)
    return {name: value for name, value in offered.items() if name in named}


def takes_any(target: Callable[..., object]) -> bool:
    """Returns whether a function or a class has `**kwargs`."""
    return any(x.kind is x.VAR_KEYWORD for x in parameters_of(target).values())


def asks_for(method: Callable[..., object], name: str) -> bool:
    """Returns whether `call` would give a method the value of this name."""
    return name in parameters_of(method) or takes_any(method)


def lacking(target: Callable[..., object], /, *args: object, **kwargs: object) -> str | None:
    """Returns the first required parameter that these arguments leave without a value."""
    for name, x in list(parameters_of(target).items())[len(args) :]:
        is_variadic = x.kind in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
        if x.default is x.empty and not is_variadic and name not in kwargs:
            return name
    return None


def call(method: Callable[..., Result], /, *args: object, **offered: object) -> Result:
    """Calls a method with what it names. With `**kwargs` it gets all, to pass them to `super`."""
    given = offered if takes_any(method) else taken(method, offered)
    if name := lacking(method, *args, **given):
        raise UserError(
            f"{method.__qualname__} asks for {name}. It may name only {', '.join(offered)}."
        )
    return method(*args, **given)
