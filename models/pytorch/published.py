"""`model=torch`: a published classifier or backbone, built by timm or transformers themselves.

Only classes that those libraries ship are built. A repository gives its settings and its arrays.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ropeway.errors import UserError

Arrays = Mapping[str, np.ndarray]
# Keys of a config.json that name classes, files or code. The models need none of them.
_UNUSED = ("id2label", "label2id", "label_names", "label_descriptions", "auto_map", "architectures")
_OF_TIMMS_WEIGHTS = ("input_size", "num_classes", "first_conv", "classifier", "label_offset")
_OTHER_KIND = (
    "model.pretrained and the data do not fit: model=torch reads images with a model for "
    "images, or text with a model for text. Choose another, or set dataset.text_columns."
)


def settings_of(config: Mapping[str, Any]) -> str:
    """Returns the part of a config.json from which `create` builds a model."""
    if config.get("quantization_config"):
        raise UserError("model.pretrained has quantized weights. Choose the original ones.")
    kept = {k: x for k, x in config.items() if k not in _UNUSED and not k.startswith("_")}
    return json.dumps(kept, sort_keys=True)


def create(
    published: str,
    published_arrays: Arrays | None,
    input_shape: Any,
    num_outputs: int,
    padding_id: int | None = None,
    **options: Any,
) -> Any:
    """Returns the PyTorch module. Its attribute `loaded` names the arrays that were published.

    `options` are further arguments of `timm.create_model`, or entries of transformers' config.
    """
    import torch

    config = json.loads(published)
    if isinstance(input_shape, dict):
        raise UserError(
            f"model=torch reads one image or text, and the inputs are {', '.join(input_shape)}. "
            "Leave columns out with dataset.ignore_columns, or use model=bert or model=mixed."
        )
    state = {
        name: torch.tensor(x if x.dtype.kind in "biu" else x.astype(np.float32))
        for name, x in (published_arrays or {}).items()
    }
    is_of_timm = "architecture" in config
    if (is_of_timm or padding_id is None) and len(input_shape) != 3:
        raise UserError(_OTHER_KIND)
    if is_of_timm:
        return _of_timm(config, state, input_shape, num_outputs, options)
    return _of_transformers(config | {"num_labels": num_outputs}, state, padding_id, options)


def _of_timm(
    config: dict[str, Any], state: Any, shape: tuple[int, ...], outputs: int, options: Any
) -> Any:
    import timm
    import torch

    if (name := config["architecture"]) not in timm.list_models():
        raise UserError(f"timm {timm.__version__} has no {name}. Upgrade timm.")
    stated = config.get("pretrained_cfg") or {}
    weights = {key: stated[key] for key in _OF_TIMMS_WEIGHTS if key in stated}
    weights |= {"num_classes": config["num_classes"]} if "num_classes" in config else {}
    named = {k: x for k, x in config.get("model_args", {}).items() if "pretrained" not in k}
    named |= {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    named |= {"img_size": shape[:2]} if stated.get("fixed_input_size") else {}
    named |= {"num_classes": outputs, "in_chans": shape[2]} | options
    build = timm.models.model_entrypoint(name)
    with torch.random.fork_rng([]):  # so that what is not loaded stays equal to this
        module = build(pretrained=False, **named)
    if not state:
        return module
    try:  # timm's own loading adapts the positions and the first layer, and leaves other heads out
        loaded = build(True, pretrained_cfg=weights | {"state_dict": dict(state)}, **named)
    except (RuntimeError, KeyError) as error:
        raise _misfit(name, str(error).strip().splitlines()[:2][-1].strip()[:200]) from error
    heads = tuple(f"{x}." for x in np.ravel(module.pretrained_cfg.get("classifier") or ()))
    is_kept, first = weights.get("num_classes") == named["num_classes"], module.state_dict()
    found = {k: x for k, x in loaded.state_dict().items() if is_kept or not k.startswith(heads)}
    for key in found.keys() - state.keys():  # of which timm says nothing if the classes differ
        if found[key].is_floating_point() and found[key].equal(first[key]):
            raise _misfit(name, f"{key} is absent")
    module.load_state_dict(found, strict=False)
    module.loaded = [*found]
    return module


def _of_transformers(config: dict[str, Any], state: Any, padding_id: Any, options: Any) -> Any:
    import torch
    import transformers

    if (kind := config.pop("model_type", None)) not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"transformers {transformers.__version__} has no model_type {kind}, and Ropeway runs "
            "no code from a repository. Upgrade transformers, or choose another model."
        )
    is_text, flips = padding_id is not None, config.pop("flips_channels", False)
    settings = transformers.CONFIG_MAPPING[kind].from_dict(config | {"attn_implementation": None})
    for key in (x for x in options if not hasattr(settings, x)):
        raise UserError(f"model.{key} is no setting of {type(settings).__name__}. Remove it.")
    settings.update(
        options | {"use_cache": False} | ({"pad_token_id": padding_id} if is_text else {})
    )
    classifiers = (
        transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if is_text
        else transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    )
    builder = classifiers.get(type(settings), None) or transformers.MODEL_MAPPING[type(settings)]
    builder = builder[0] if isinstance(builder, tuple) else builder
    if builder.main_input_name != ("input_ids" if is_text else "pixel_values"):
        raise UserError(_OTHER_KIND)
    named = {"attn_implementation": "sdpa" if builder._supports_sdpa else "eager"}
    named["dtype"] = torch.float32
    if not state:
        module, new = builder._from_config(settings, **named), set[str]()
    else:
        named |= {"ignore_mismatched_sizes": True, "output_loading_info": True}  # type: ignore[dict-item]
        module, info = builder.from_pretrained(None, config=settings, state_dict=state, **named)
        new = {*info["missing_keys"], *(x[0] for x in info["mismatched_keys"])}
        body = "" if module.base_model is module else f"{module.base_model_prefix}."
        for name in sorted(x for x in new if x.startswith(body) and "pooler" not in x):
            raise _misfit(kind, f"{name} is absent, or has another shape")
    loaded = [name for name in module.state_dict() if name not in new]
    if flips:  # its publisher's preprocessing gives it blue, green and red
        module.register_forward_pre_hook(lambda _, given: (given[0].flip(1),))
    if type(settings) not in classifiers:
        from ropeway.models.pytorch.backbone import WithHead

        module, loaded = WithHead(module, settings.num_labels), [f"body.{x}" for x in loaded]
    module.loaded = loaded if state else None
    return module


def _misfit(architecture: str, cause: str) -> UserError:
    return UserError(
        f"The weights of model.pretrained do not fit {architecture}: {cause.rstrip('.')}. "
        "Put their own config.json beside them."
    )
