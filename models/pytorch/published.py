"""`model=torch`: a published classifier or backbone, built by timm or transformers themselves.

Only classes that those libraries ship are built. A repository gives its settings and its arrays.
This module is imported to check the settings, so it does not load PyTorch itself.
"""

import json
from typing import TYPE_CHECKING, Any

from ropeway.errors import UserError
from ropeway.models.protocols import Arrays, Config

if TYPE_CHECKING:
    from ropeway.models.pytorch.libraries import Built

# Keys of a config.json that name classes, files or code. The models need none of them.
_UNUSED = ("id2label", "label2id", "label_names", "label_descriptions", "auto_map", "architectures")


def settings_of(config: Config) -> str:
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
) -> "Built":
    """Returns the PyTorch module, and the names of the arrays that were published.

    `options` are further arguments of `timm.create_model`, or entries of transformers' config.
    """
    from ropeway.models.pytorch import libraries

    if isinstance(input_shape, dict):
        raise UserError(
            f"model=torch reads one image or text, and the inputs are {', '.join(input_shape)}. "
            "Leave columns out with dataset.ignore_columns, or use model=bert or model=mixed."
        )
    config, arrays = json.loads(published), published_arrays or {}
    return libraries.built(config, arrays, input_shape, num_outputs, padding_id, options)
