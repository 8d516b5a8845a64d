"""Turning a `Component` into a callable, with its settings checked against the signature."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import hydra.utils
from pydantic import ConfigDict, TypeAdapter, ValidationError

from ropeway.conf.mistakes import invalid_value, unknown_setting
from ropeway.conf.schema import Component, Config
from ropeway.errors import UserError

_LENIENT = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def locate(component: Component, key: str) -> Callable[..., Any]:
    """Imports and returns the function or class that a component's `_target_` names."""
    try:
        target = hydra.utils._locate(component.target)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, UserError):  # a module that needs an extra says so
            raise cause from None
        fix = "Give it as MODULE.NAME, installed or in the working folder."
        missing = cause.name if isinstance(cause, ImportError) else None
        if missing and not f"{component.target}.".startswith(f"{missing}."):
            fix = "Check that its packages are installed, in versions that fit together."
        raise UserError(
            f"{key}._target_={component.target} cannot be imported: {cause}. {fix}"
        ) from error
    if not callable(target):
        raise UserError(f"{key}._target_={component.target} is not a function or a class.")
    return target


def parameters(component: Component, key: str) -> Mapping[str, inspect.Parameter]:
    """Returns the parameters of a component's target, by name."""
    return _signature(locate(component, key)).parameters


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
    accepted = parameters(component, key)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    arguments = {name: value for name, value in offered.items() if name in accepted}
    for name, value in component.options.items():
        if name in accepted:
            arguments[name] = _converted(value, accepted[name].annotation, f"{key}.{name}")
        elif takes_any:
            arguments[name] = _converted(value, Any, f"{key}.{name}")
        else:
            known = (accepted.keys() - offered.keys()) | type(component).model_fields.keys()
            raise unknown_setting(f"{key}.{name}", [f"{key}.{other}" for other in known], {})
    return functools.partial(locate(component, key), **arguments)


def bind_fully(component: Component, key: str, /, **offered: Any) -> functools.partial[Any]:
    """Binds a target as `bind` does, and refuses it if a required parameter has no value."""
    bound = bind(component, key, **offered)
    for name, parameter in parameters(component, key).items():
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if parameter.default is parameter.empty and not variadic and name not in bound.keywords:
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
            f"{key}: {component.target} must take ({', '.join(arguments)}): {error}."
        ) from error
    return bound


def build(component: Component, key: str, /, **offered: Any) -> Any:
    """Calls a component's target with its settings, and with what it takes of `offered`."""
    return bind_fully(component, key, **offered)()


def _signature(target: Callable[..., Any]) -> inspect.Signature:
    # A metaclass, such as Flax's, hides a class's real parameters behind (*args, **kwargs).
    function = functools.partial(target.__init__, None) if inspect.isclass(target) else target
    try:
        return inspect.signature(function, eval_str=True)
    except NameError:  # annotations that exist only for type checkers
        return inspect.signature(function)


def _converted(value: Any, annotation: Any, key: str) -> Any:
    if isinstance(value, dict) and "_target_" in value:
        return build(Component(**value), key)
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        return TypeAdapter(tuple[annotation], config=_LENIENT).validate_python((value,))[0]
    except ValidationError as error:
        raise invalid_value(error, key) from error
