"""A model's settings, completed by those that its pretrained weights come with.

A model takes part if it has a static method `options_from(config)`, which reads a config.json.
Its settings that are null then come from there, or else from its constructor's defaults.
"""

from typing import Any

from ropeway.conf.build import locate, parameters
from ropeway.conf.schema import Component, ModelConfig
from ropeway.errors import UserError

_OF_TRAINING = ("dropout", "remat")  # settings that weights do not depend on


def settled(model: ModelConfig, config: dict[str, Any]) -> Component:
    """Returns the architecture for a pretrained model's config, which is empty if there is none."""
    if not hasattr(kind := locate(model, "model"), "options_from"):
        if config.get("model_type") == "llama" and model.target.startswith("ropeway.models."):
            raise UserError(f"model.pretrained={model.source} is a language model. Add model=gpt.")
        return model.architecture
    taken = parameters(model, "model")
    brought = {name: x for name, x in _brought(kind, model, config).items() if x is not None}
    chosen = {name: x for name, x in model.options.items() if x is not None}
    for name in chosen.keys() & brought.keys():
        if chosen[name] != brought[name]:
            raise UserError(
                f"model.{name}={chosen[name]}, and model.pretrained={model.source} has "
                f"{brought[name]}. Unset it."
            )
    defaults = {name: taken[name].default if name in taken else None for name in model.options}
    return Component(_target_=model.target, **defaults | brought | chosen)


def _brought(kind: Any, model: ModelConfig, config: dict[str, Any]) -> dict[str, Any]:
    if "_target_" in config or not config:  # Ropeway's own weights, or a bare file
        is_same = config.get("_target_") == model.target
        return {k: x for k, x in config.items() if is_same and k not in ("_target_", *_OF_TRAINING)}
    try:
        return kind.options_from(config)
    except ValueError as error:
        raise UserError(
            f"The config.json of model.pretrained={model.source} has {error}, which "
            f"{kind.__name__} does not implement. Choose another model."
        ) from None
