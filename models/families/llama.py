"""Llama, from which most other families differ in a few details."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from ropeway.models import rope
from ropeway.models.families.family import Decoder, Supported, require
from ropeway.models.protocols import Arrays, Config, Settings

_SUPPORTED_SCALING: Supported = {
    "rope_type": ("default", "dynamic", *rope.SCALINGS),  # dynamic begins only beyond the context
    "truncate": (True,),
    "partial_rotary_factor": (1,),
    "mscale": (),
}


class Llama(Decoder):
    """RMS norm, rotary positions, grouped-query attention and SwiGLU, without biases."""

    name, architecture = "llama", "LlamaForCausalLM"
    keys: ClassVar = {
        "layers": ("num_hidden_layers", 32),
        "width": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "hidden": ("intermediate_size", 11_008),
        "tie_embeddings": ("tie_word_embeddings", False),
        "rope_base": ("rope_theta", 10_000.0),
        "rope_scaling": ("rope_scaling", None),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "vocabulary": ("vocab_size", 32_000),
        "context": ("max_position_embeddings", 2048),
    }
    fixed = Decoder.fixed | {
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
    }
    names: ClassVar = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
    blocks = "model.layers"
    block_names: ClassVar = {
        "attention_norm": "input_layernorm",
        "attention.query": "self_attn.q_proj",
        "attention.key": "self_attn.k_proj",
        "attention.value": "self_attn.v_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    }

    def settings(self, config: Config) -> Settings:
        settings = super().settings(config)
        settings["kv_heads"] = settings["kv_heads"] or settings["heads"]
        # transformers 5 has moved the base and the scaling into one entry.
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        scaling = {k: x for k, x in (config.get(key) or {}).items() if x is not None}
        settings["rope_base"] = scaling.pop("rope_theta", settings["rope_base"])
        older_kind = scaling.pop("type", "default")
        kind = scaling.setdefault("rope_type", older_kind)
        require(scaling, _SUPPORTED_SCALING, prefix=f"{key}.")
        if kind == "yarn":
            scaling.setdefault("original_max_position_embeddings", settings["context"])
        return settings | {"rope_scaling": scaling if kind in rope.SCALINGS else None}

    def unpacked(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        return {name: x for name, x in arrays.items() if not name.endswith("rotary_emb.inv_freq")}
