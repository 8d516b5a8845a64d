"""Completes a model's settings with those that its pretrained weights come with.

This applies to a model that is a `ReadsConfig`. Each setting that the user leaves null comes from
the weights' config.json, or else from the constructor's default.
"""

import re

from ropeway.conf.build import locate, parameters
from ropeway.conf.schema import NO_USUAL_WEIGHTS, OF_LIBRARIES, Component, ModelConfig
from ropeway.errors import UserError
from ropeway.models.families import DECODERS, ENCODERS
from ropeway.models.protocols import Config, ReadsConfig, Settings

_NOT_INHERITED = ("_target_", "dropout", "remat")  # weights do not depend on the last two
_ADVISORY = ("pooling", "normalize")  # settings in which the user may differ from the publisher
_KINDS = (DECODERS, "a language model", "gpt"), (ENCODERS, "a text encoder", "bert")
# The architectures of timm that each module computes. Others may have the same names and shapes.
_OF_TIMM = {"resnet": r"(tv_)?resnet\d+", "mobilenet": r"mobilenetv2_\d+", "vit": "vit_.*"}
_ALWAYS_SAVED = {"in_chans", "num_classes", "global_pool"}  # by timm, among `model_args`
_IMPORT = "Use model=torch, which imports any model of timm or transformers."


def resolve_settings(model: ModelConfig, config: Config) -> Component:
    """Returns the model's complete settings. `config` is empty without pretrained weights."""
    if model.target in OF_LIBRARIES:
        return model.architecture
    if model.target.startswith("ropeway.models."):
        _require_its_kind(model, config)
    elif model.pretrained and not (model.source or "pretrained" in parameters(model, "model")):
        raise UserError(NO_USUAL_WEIGHTS)
    if not isinstance(kind := locate(model, "model"), ReadsConfig):
        return model.architecture
    pretrained = _without_nulls(_pretrained_options(kind, model, config))
    chosen = _without_nulls(model.options)
    free = () if "_target_" in config else _ADVISORY
    for name, value in chosen.items():
        if name not in free and value != pretrained.get(name, value):
            raise UserError(
                f"model.{name}={value}, and model.pretrained={model.source} has "
                f"{pretrained[name]}. Unset it."
            )
    accepted = parameters(model, "model")
    defaults = {
        name: accepted[name].default if name in accepted else None for name in model.options
    }
    return Component(_target_=model.target, **defaults | pretrained | chosen)


def _require_its_kind(model: ModelConfig, config: Config) -> None:
    """Refuses published weights of another architecture than a shipped model computes."""
    kind, module = config.get("model_type"), model.target.split(".")[2]
    for families, what, option in _KINDS:
        if str(kind) in families and module != option:
            raise UserError(f"model.pretrained={model.source} is {what}. Add model={option}.")
    if module in ("gpt", "bert") or not (name := config.get("architecture") or kind):
        return
    changes = {"global_pool": "avg", **(config.get("model_args") or {})}
    is_unchanged = changes.keys() <= _ALWAYS_SAVED and changes["global_pool"] == "avg"
    is_plain = "architecture" in config and (module == "vit" or is_unchanged)
    if not (is_plain and re.fullmatch(_OF_TIMM.get(module, ""), str(name))):
        maker = "timm's" if "architecture" in config else "transformers'"
        raise UserError(
            f"model.pretrained={model.source} is {maker} {name}, which "
            f"{_class_name(model)} does not compute. {_IMPORT}"
        )


def _pretrained_options(kind: ReadsConfig, model: ModelConfig, config: Config) -> Settings:
    """Returns the model's settings that a pretrained model's config states."""
    if "_target_" in config or not config:  # Ropeway's own weights, or a bare file
        is_same = config.get("_target_") == model.target
        return {name: x for name, x in config.items() if is_same and name not in _NOT_INHERITED}
    try:
        return kind.options_from(config)
    except ValueError as error:
        raise UserError(
            f"{_class_name(model)} cannot compute model.pretrained={model.source}, whose "
            f"config.json has {error}. Choose another model, or use model=torch for a classifier."
        ) from None


def _class_name(model: ModelConfig) -> str:
    return model.target.rpartition(".")[2]


def _without_nulls(settings: Config) -> Settings:
    return {name: x for name, x in settings.items() if x is not None}
