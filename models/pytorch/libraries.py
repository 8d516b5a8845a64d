"""Has timm or transformers build a published model, and load its arrays.

Each library is imported only for its own models, as that takes seconds. No other module uses
the private API of transformers.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ropeway.errors import UserError
from ropeway.models.protocols import Config, Settings

State = dict[str, torch.Tensor]
_OF_TIMMS_WEIGHTS = ("input_size", "num_classes", "first_conv", "classifier", "label_offset")
_OTHER_KIND = (
    "model.pretrained and the data do not fit: model=torch reads images with a model for "
    "images, or text with a model for text. Choose another, or set dataset.text_columns."
)


class Built(NamedTuple):
    """A PyTorch module, and the names of the arrays that its library took from published ones."""

    module: torch.nn.Module
    loaded: tuple[str, ...] = ()


class WithHead(torch.nn.Module):
    """Classifies the mean of a backbone's last hidden states."""

    def __init__(self, body: torch.nn.Module, outputs: int) -> None:
        super().__init__()
        config = body.config
        width = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]
        self.body, self.head = body, torch.nn.Linear(width, outputs)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The first argument may also be pixels, which have no mask."""
        if attention_mask is None:
            states = self.body(input_ids).last_hidden_state
            return self.head(states.mean((2, 3) if states.ndim == 4 else 1))
        states = self.body(input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[..., None]
        return self.head((states * weights).sum(1) / weights.sum(1))


def built(
    config: Config,
    arrays: Mapping[str, np.ndarray],
    shape: tuple[int, ...],
    outputs: int,
    padding_id: int | None,
    options: Settings,
) -> Built:
    """Returns the model of a config.json for inputs of this shape. Only a text has a padding."""
    is_of_timm = "architecture" in config
    if (is_of_timm or padding_id is None) and len(shape) != 3:
        raise UserError(_OTHER_KIND)
    state = {
        name: torch.tensor(x if x.dtype.kind in "biu" else x.astype(np.float32))
        for name, x in arrays.items()
    }
    if is_of_timm:
        return _of_timm(config, state, shape, outputs, options)
    return _of_transformers({**config, "num_labels": outputs}, state, padding_id, options)


def _of_timm(
    config: Config, state: State, shape: tuple[int, ...], outputs: int, options: Settings
) -> Built:
    import timm

    if (name := config["architecture"]) not in timm.list_models():
        raise UserError(f"timm {timm.__version__} has no {name}. Upgrade timm.")
    stated = config.get("pretrained_cfg") or {}
    named = {k: x for k, x in config.get("model_args", {}).items() if "pretrained" not in k}
    if config.get("global_pool"):
        named["global_pool"] = config["global_pool"]
    if stated.get("fixed_input_size"):
        named["img_size"] = shape[:2]
    named |= {"num_classes": outputs, "in_chans": shape[2]} | options
    build = timm.models.model_entrypoint(name)
    with torch.random.fork_rng([]):  # so that what is not loaded stays equal to this
        module = build(pretrained=False, **named)
    if not state:
        return Built(module)

    weights = {key: stated[key] for key in _OF_TIMMS_WEIGHTS if key in stated}
    if "num_classes" in config:
        weights["num_classes"] = config["num_classes"]
    try:  # timm's own loading adapts the positions and the first layer, and leaves other heads out
        loaded = build(True, pretrained_cfg=weights | {"state_dict": dict(state)}, **named)
    except (RuntimeError, KeyError) as error:
        raise _misfit(name, str(error).strip().splitlines()[:2][-1].strip()[:200]) from error
    heads = tuple(f"{x}." for x in np.ravel(module.pretrained_cfg.get("classifier") or ()))
    keeps_head = weights.get("num_classes") == named["num_classes"]
    found = {k: x for k, x in loaded.state_dict().items() if keeps_head or not k.startswith(heads)}
    initial = module.state_dict()
    for key in found.keys() - state.keys():  # of which timm says nothing if the classes differ
        if found[key].is_floating_point() and found[key].equal(initial[key]):
            raise _misfit(name, f"{key} is absent")
    module.load_state_dict(found, strict=False)
    return Built(module, tuple(found))


def _of_transformers(
    config: dict[str, Any], state: State, padding_id: int | None, options: Settings
) -> Built:
    import transformers

    if (kind := config.pop("model_type", None)) not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"transformers {transformers.__version__} has no model_type {kind}, and Ropeway runs "
            "no code from a repository. Upgrade transformers, or choose another model."
        )
    is_text, flips = padding_id is not None, config.pop("flips_channels", False)
    settings = transformers.CONFIG_MAPPING[kind].from_dict(config | {"attn_implementation": None})
    for key in options:
        if not hasattr(settings, key):
            raise UserError(f"model.{key} is no setting of {type(settings).__name__}. Remove it.")
    settings.update(options | {"use_cache": False})
    if is_text:
        settings.update({"pad_token_id": padding_id})
        classifiers = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    else:
        classifiers = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    builder = classifiers.get(type(settings), None) or transformers.MODEL_MAPPING[type(settings)]
    builder = builder[0] if isinstance(builder, tuple) else builder
    if builder.main_input_name != ("input_ids" if is_text else "pixel_values"):
        raise UserError(_OTHER_KIND)

    module, loaded = _with_state(builder, settings, state, kind)
    if flips:  # its publisher's preprocessing gives it blue, green and red
        module.register_forward_pre_hook(lambda _, given: (given[0].flip(1),))
    if type(settings) in classifiers:
        return Built(module, loaded)
    return Built(WithHead(module, settings.num_labels), tuple(f"body.{x}" for x in loaded))


def _with_state(builder: Any, settings: object, state: State, kind: str) -> Built:
    """Builds a class of transformers. Only its head and its pooler may be absent from the state."""
    attention = "sdpa" if builder._supports_sdpa else "eager"
    named = {"attn_implementation": attention, "dtype": torch.float32}
    if not state:
        return Built(builder._from_config(settings, **named))
    module, info = builder.from_pretrained(
        None,
        config=settings,
        state_dict=state,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **named,
    )
    new = {*info["missing_keys"], *(x[0] for x in info["mismatched_keys"])}
    body = "" if module.base_model is module else f"{module.base_model_prefix}."
    if absent := [name for name in new if name.startswith(body) and "pooler" not in name]:
        raise _misfit(kind, f"{min(absent)} is absent, or has another shape")
    return Built(module, tuple(name for name in module.state_dict() if name not in new))


def _misfit(architecture: str, cause: str) -> UserError:
    return UserError(
        f"The weights of model.pretrained do not fit {architecture}: {cause.rstrip('.')}. "
        "Put their own config.json beside them."
    )
