"""Completes a model's settings with those that its pretrained weights come with.

This applies to a model with a static method `options_from(config)`, which reads a config.json. Each
setting that the user leaves null comes from that file, or else from the constructor's default.
"""

import re
from typing import Any

from ropeway.conf.build import locate, parameters
from ropeway.conf.schema import NO_USUAL_WEIGHTS, OF_LIBRARIES, Component, ModelConfig
from ropeway.errors import UserError
from ropeway.models.families import DECODERS, ENCODERS

_TRAINING_ONLY = ("dropout", "remat")  # settings that weights do not depend on
_ADVISORY = ("pooling", "normalize")  # settings in which the user may differ from the publisher
_KINDS = (DECODERS, "a language model", "gpt"), (ENCODERS, "a text encoder", "bert")
# The architectures of timm that each module computes. Others may have the same names and shapes.
_OF_TIMM = {"resnet": r"(tv_)?resnet\d+", "mobilenet": r"mobilenetv2_\d+", "vit": "vit_.*"}
_IMPORT = "Use model=torch, which imports any model of timm or transformers."


def resolve_settings(model: ModelConfig, config: dict[str, Any]) -> Component:
    """Returns the model's complete settings. `config` is empty without pretrained weights."""
    if model.target in OF_LIBRARIES:
        return model.architecture
    if model.target.startswith("ropeway.models."):
        _require_its_kind(model, config)
    elif model.pretrained and not (model.source or "pretrained" in parameters(model, "model")):
        raise UserError(NO_USUAL_WEIGHTS)
    if not hasattr(kind := locate(model, "model"), "options_from"):
        return model.architecture
    accepted = parameters(model, "model")
    pretrained = {
        name: x for name, x in _pretrained_options(kind, model, config).items() if x is not None
    }
    chosen = {name: x for name, x in model.options.items() if x is not None}
    for name in chosen.keys() & pretrained.keys() - {*_ADVISORY * ("_target_" not in config)}:
        if chosen[name] != pretrained[name]:
            raise UserError(
                f"model.{name}={chosen[name]}, and model.pretrained={model.source} has "
                f"{pretrained[name]}. Unset it."
            )
    defaults = {
        name: accepted[name].default if name in accepted else None for name in model.options
    }
    return Component(_target_=model.target, **defaults | pretrained | chosen)


def _require_its_kind(model: ModelConfig, config: dict[str, Any]) -> None:
    """Refuses published weights of another architecture than a shipped model computes."""
    kind, module = config.get("model_type"), model.target.split(".")[2]
    for families, what, option in _KINDS:
        if str(kind) in families and module != option:
            raise UserError(f"model.pretrained={model.source} is {what}. Add model={option}.")
    if module in ("gpt", "bert") or not (name := config.get("architecture") or kind):
        return
    is_plain = "architecture" in config and (module == "vit" or not config.get("model_args"))
    if not (is_plain and re.fullmatch(_OF_TIMM.get(module, ""), str(name))):
        maker = "timm's" if "architecture" in config else "transformers'"
        raise UserError(
            f"model.pretrained={model.source} is {maker} {name}, which "
            f"{model.target.rpartition('.')[2]} does not compute. {_IMPORT}"
        )


def _pretrained_options(kind: Any, model: ModelConfig, config: dict[str, Any]) -> dict[str, Any]:
    """Returns the model's settings that a pretrained model's config states."""
    if "_target_" in config or not config:  # Ropeway's own weights, or a bare file
        is_same = config.get("_target_") == model.target
        return {
            k: x for k, x in config.items() if is_same and k not in ("_target_", *_TRAINING_ONLY)
        }
    try:
        return kind.options_from(config)
    except ValueError as error:
        raise UserError(
            f"{kind.__name__} cannot compute model.pretrained={model.source}, whose config.json "
            f"has {error}. Choose another model, or use model=torch for a classifier."
        ) from None
