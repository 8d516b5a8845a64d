"""Turning a `Component` into a callable, with its settings checked against the signature."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ropeway.arguments import lacking, parameters_of, taken, takes_any
from ropeway.conf.credentials import require_restored
from ropeway.conf.hydra_internals import import_object
from ropeway.conf.mistakes import invalid_value, unknown_setting
from ropeway.conf.nested import targets_in
from ropeway.conf.schema import Component, Config
from ropeway.errors import UserError
from ropeway.tracebacks import users_frames

_LENIENT = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)
# Arguments always arrive as plain lists and dicts, which is all that `_convert_` can ask for.
_FOR_HYDRA = ("_args_", "_partial_", "_recursive_", "_convert_")


def locate(component: Component, key: str) -> Callable[..., Any]:
    """Imports and returns the function or class that a component's `_target_` names."""
    try:
        target = import_object(component.target)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, UserError):  # a module that needs an extra says so
            raise cause from None
        fix = "Give it as MODULE.NAME, installed or in the working folder."
        missing = cause.name if isinstance(cause, ImportError) else None
        if missing and not f"{component.target}.".startswith(f"{missing}."):
            fix = "Check that its packages are installed, in versions that fit together."
        elif users_frames(cause):
            fix = "Mend that."
        fix = "\n".join(filter(None, [fix, users_frames(cause)]))
        raise UserError(
            f"{key}._target_={component.target} cannot be imported: {cause}. {fix}"
        ) from error
    if not callable(target):
        raise UserError(f"{key}._target_={component.target} is not a function or a class.")
    return target


def parameters(component: Component, key: str) -> Mapping[str, inspect.Parameter]:
    """Returns the parameters of a component's target, by name."""
    return parameters_of(locate(component, key))


def stage_parameters(config: Config) -> Collection[str]:
    """Returns the names of the parameters that the pipeline's only stage takes.

    They decide what the stage is given, and which settings its result depends on.
    """
    return parameters(config.pipeline.stage, "pipeline").keys()


def bind(component: Component, key: str, /, **offered: Any) -> functools.partial[Any]:
    """Returns a component's target with its settings checked and bound.

    Of `offered`, only what the target names as a parameter is bound. `key` is where the component
    stands in the config, for messages.
    """
    accepted = parameters_of(target := locate(component, key))
    positional = _built(component.options.get("_args_", []), f"{key}._args_")
    builds_nested = component.options.get("_recursive_", True)
    offered = {k: x for k, x in offered.items() if k not in list(accepted)[: len(positional)]}
    arguments = taken(target, offered)
    for name, value in component.options.items():
        if name in _FOR_HYDRA:
            continue
        require_restored(f"{key}.{name}", value)
        if name not in accepted and not takes_any(target):
            known = (accepted.keys() - offered.keys()) | type(component).model_fields.keys()
            raise unknown_setting(f"{key}.{name}", [f"{key}.{other}" for other in known], {})
        if builds_nested and (built := _built(value, f"{key}.{name}")) is not value:
            arguments[name] = built
        else:
            annotation = accepted[name].annotation if name in accepted else Any
            arguments[name] = _converted(value, annotation, f"{key}.{name}")
    return functools.partial(target, *positional, **arguments)


def bind_fully(component: Component, key: str, /, **offered: Any) -> functools.partial[Any]:
    """Binds a target as `bind` does, and refuses it if a required parameter has no value."""
    bound = bind(component, key, **offered)
    if name := lacking(bound.func, *bound.args, **bound.keywords):
        raise UserError(f"{component.target} needs {key}.{name}. Add +{key}.{name}=...")
    return bound


def bind_function(
    component: Component, key: str, *arguments: str, **named: Any
) -> functools.partial[Any]:
    """Binds a target as `bind` does, and checks that it can be called with these arguments."""
    bound = bind(component, key)
    try:
        inspect.signature(bound).bind(*arguments, **named)
    except TypeError as error:
        raise UserError(
            f"{key}: {component.target} must take ({', '.join([*arguments, *named])}): {error}."
        ) from error
    return bound


def build(component: Component, key: str, /, **offered: Any) -> Any:
    """Calls a component's target with its settings, and with what it takes of `offered`."""
    return bind_fully(component, key, **offered)()


def instantiate(component: Component, key: str, /, **offered: Any) -> Any:
    """Builds a component, or only binds it if it has Hydra's `_partial_: true`."""
    return (bind if is_partial(component) else build)(component, key, **offered)


def is_partial(component: Component) -> bool:
    """Returns whether a component stands for its target itself, and not for the call's result."""
    return component.options.get("_partial_") is True


def _built(value: Any, key: str) -> Any:
    """Returns the value with each nested `_target_` built, or the same object if it has none."""
    if not targets_in(value):
        return value
    if isinstance(value, list):
        return [_built(item, f"{key}.{index}") for index, item in enumerate(value)]
    if "_target_" in value:
        return instantiate(Component(**value), key)
    return {name: _built(item, f"{key}.{name}") for name, item in value.items()}


def _converted(value: Any, annotation: Any, key: str) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        return TypeAdapter(tuple[annotation], config=_LENIENT).validate_python((value,))[0]
    except ValidationError as error:
        raise invalid_value(error, key) from error
