"""How Hugging Face `transformers` describes a Llama model: its config.json, and its arrays."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

# For each of `Gpt`'s settings: its key in config.json, and transformers' default for that key.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "layers": ("num_hidden_layers", 32),
    "width": ("hidden_size", 4096),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "hidden": ("intermediate_size", 11008),
    "tie_embeddings": ("tie_word_embeddings", False),
    "rope_base": ("rope_theta", 10_000.0),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "vocabulary": ("vocab_size", 32_000),
    "context": ("max_position_embeddings", 2048),
}
# Options for which `Gpt` implements only one value.
_FIXED: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
}
# More such options, which a config.json may have but `config_of` does not write.
_OPTIONAL = {"rope_interleaved": False, "rope_parameters": {"rope_type": "default"}}
# Keys that say how the model was made or stored, and do not affect what it computes.
_IGNORED = re.compile(
    r"_name_or_path|transformers[._].*|unsloth_.*|(torch_)?dtype|(bos|eos|pad)_token_id"
    r"|initializer_range|is_llama_config|pretraining_tp|use_cache"
)
_BLOCK_NAMES = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}


def options_from(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `Gpt`'s settings for a config.json. A `ValueError` names what is not implemented."""
    given = {key: x for key, x in config.items() if x is not None and not _IGNORED.fullmatch(key)}
    if isinstance(rope := given.get("rope_parameters"), dict) and "rope_theta" in rope:
        given["rope_parameters"] = rope = dict(rope)
        given["rope_theta"] = rope.pop("rope_theta")
    options = {name: given.pop(key, default) for name, (key, default) in _SETTINGS.items()}
    if (kind := given.get("model_type")) != "llama":  # its other options would be noise
        raise ValueError(f"model_type={json.dumps(kind)}")
    supported = _FIXED | _OPTIONAL
    if unsupported := [key for key, value in given.items() if value != supported.get(key)]:
        raise ValueError(", ".join(f"{key}={json.dumps(given[key])[:80]}" for key in unsupported))
    options["kv_heads"] = options["kv_heads"] or options["heads"]
    return options


def config_of(**options: Any) -> dict[str, Any]:
    """Returns the config.json for `Gpt`'s settings."""
    return _FIXED | {key: options[name] for name, (key, _) in _SETTINGS.items()}


def layer_names(blocks: int) -> dict[str, str]:
    """Returns the name in transformers of each of `Gpt`'s layers."""
    return {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"} | {
        f"blocks.{index}.{ours}": f"model.layers.{index}.{theirs}"
        for index in range(blocks)
        for ours, theirs in _BLOCK_NAMES.items()
    }


def without_derived(arrays: Mapping[str, np.ndarray], tied: bool) -> dict[str, np.ndarray]:
    """Drops the arrays that some files store needlessly: rotary frequencies and a tied head."""
    kept = {name: x for name, x in arrays.items() if not name.endswith("rotary_emb.inv_freq")}
    head, embedding = kept.get("lm_head.weight"), kept.get("model.embed_tokens.weight")
    if tied and head is not None and embedding is not None and np.array_equal(head, embedding):
        del kept["lm_head.weight"]
    return kept
