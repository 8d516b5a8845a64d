"""Adapters in the folders of Hugging Face's PEFT, which vLLM reads too."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg

from ropeway.conf.schema import LoraConfig
from ropeway.errors import UserError
from ropeway.models.families import DECODERS
from ropeway.models.families.family import Supported, require
from ropeway.models.protocols import Config
from ropeway.pipelines.system import array_files, hub
from ropeway.pipelines.trained import adapters
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.state import Arrays

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_FOLDER = "base"  # beside them, if the base is no published model
_PREFIX, _ROWS = "base_model.model.", "token_adapter.trainable_tokens_delta"
# Options that change what an adapter computes or what its base is, with the values that do not.
_SUPPORTED: Supported = {
    "peft_type": ["LORA"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
    **{key: [False] for key in ("use_dora", "use_qalora", "lora_bias")},
    **{key: [[]] for key in ("layer_replication", "target_parameters", "alora_invocation_tokens")},
    **{key: [] for key in ("arrow_config", "use_bdlora")},
}


def write(
    folder: Path,
    network: Network,
    arrays: Arrays,
    lora: LoraConfig,
    base: str,
    revision: str | None,
) -> None:
    """Writes a language model's adapters, for the base model of this name."""
    names, family = network.structure.torch_names(), DECODERS[network.structure.family]
    pairs = {names[k]: (down.T, up.T) for k, (down, up) in adapters.matrices(arrays).items()}
    kernels = {k.removesuffix(".kernel"): x for k, x in arrays.items() if k.endswith(".kernel")}
    sizes = {names[layer]: kernel.shape[1] for layer, kernel in kernels.items()}
    fused, ranks = family.fused_layers(names.values()), dict[str, int]()
    for whole, parts in fused.items():
        if own := {name: pairs.pop(name) for name in parts if name in pairs}:
            # The parts' adapters side by side are one adapter of a higher rank.
            ups = (own[x][1] if x in own else np.zeros((sizes[x], 0), np.float32) for x in parts)
            pairs[whole] = np.vstack([x for x, _ in own.values()]), scipy.linalg.block_diag(*ups)
            ranks[whole] = len(pairs[whole][0])
    stored = {
        f"{_PREFIX}{layer}.lora_{letter}.weight": x
        for layer, pair in pairs.items()
        for letter, x in zip("AB", pair, strict=True)
    }
    rows = {names[k]: x for k, x in adapters.token_rows(arrays, lora.tokens or ()).items()}
    stored |= {f"{_PREFIX}{layer}.{_ROWS}": x for layer, x in rows.items()}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "target_modules": _targets([*pairs], [*names.values(), *fused]),
        "rank_pattern": ranks,
        "alpha_pattern": {layer: lora.scale * rank for layer, rank in ranks.items()},
        "fan_in_fan_out": family.stores_kernels,
        "lora_dropout": 0.0,
        "bias": "none",
    }
    if rows:
        config["trainable_token_indices"] = {x.rpartition(".")[2]: lora.tokens for x in rows}
    folder.mkdir(parents=True, exist_ok=True)
    hub.write_json(folder / CONFIG_FILE, config)
    with (folder / WEIGHTS_FILE).open("wb") as stream:
        array_files.write(stream, stored, metadata={"format": "pt"})


def base_of(folder: Path, origin: str) -> str:
    """Returns the name or the folder of the model that an adapter belongs to."""
    config = hub.read_json(folder / CONFIG_FILE)
    try:
        require(config, _SUPPORTED)
    except ValueError as error:
        raise UserError(
            f"The adapter model.pretrained={origin} has {error}. Merge it with PEFT first."
        ) from None
    if (folder / BASE_FOLDER).is_dir():
        return str(folder / BASE_FOLDER)
    if not isinstance(name := config.get("base_model_name_or_path"), str):
        raise UserError(f"{folder / CONFIG_FILE} names no base_model_name_or_path. Add it.")
    if Path(name).is_dir():
        return str(Path(name).resolve())
    return f"{name}@{config['revision']}" if config.get("revision") else name


def merged(base: Arrays, folder: Path, stored: Arrays, *, stores_kernels: bool) -> Arrays:
    """Returns a published model's arrays with an adapter's added, in float32."""
    config, arrays = hub.read_json(folder / CONFIG_FILE), dict(base)
    stored = {name.removeprefix(_PREFIX): x.astype(np.float32) for name, x in stored.items()}

    def place(name: str) -> str:
        """Some files lack the first part of each name. A tied head is not stored at all."""
        return next((x for x in (name, name.partition(".")[2]) if x in arrays), name)

    def changed(layer: str) -> np.ndarray:
        if (name := place(f"{layer}.weight")) not in arrays:
            raise UserError(
                f"{folder / WEIGHTS_FILE} changes {layer}, of which its base model has no weights "
                "of its own. Merge it with PEFT first."
            )
        arrays[name] = arrays[name].astype(np.float32)
        return arrays[name]

    for name, x in stored.items():  # whole arrays, such as those of `modules_to_save`
        if not ("lora_" in name or name.endswith(_ROWS)):
            arrays[place(re.sub(r"\.(token_adapter\.)?base_layer", "", name))] = x
    for name, x in stored.items():
        if found := re.fullmatch(r"(.*)\.lora_(embedding_)?A(\.weight)?", name):
            layer, is_embedding = found[1], bool(found[2])
            up = stored[name.replace("_A", "_B")]
            change = _scale(config, layer, rank=len(x)) * up @ x
            is_kernel = stores_kernels and layer != "lm_head"
            changed(layer)[...] += change.T if is_embedding or is_kernel else change
        elif name.endswith(_ROWS):
            layer, tokens = name.removesuffix(f".{_ROWS}"), config["trainable_token_indices"]
            is_tied = layer == "lm_head" and place("lm_head.weight") not in arrays
            if not is_tied:
                rows = _for_layer(tokens, layer) if isinstance(tokens, dict) else tokens
                changed(layer)[rows] = x
    return arrays


def _scale(config: Config, layer: str, rank: int) -> np.float32:
    alpha = _for_layer(config.get("alpha_pattern") or {}, layer) or config.get("lora_alpha", 8)
    return np.float32(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _for_layer(by_pattern: dict[str, Any], layer: str) -> Any:
    """Returns the value of the first pattern that matches the end of a layer's name."""
    return next((x for k, x in by_pattern.items() if re.match(rf"(.*\.)?({k})$", layer)), None)


def _targets(layers: list[str], every: list[str]) -> list[str]:
    """Returns the layers by their last names, as is usual, unless that would name others too."""
    last = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    return [*last] if {x for x in every if x.rpartition(".")[2] in last} == {*layers} else layers
