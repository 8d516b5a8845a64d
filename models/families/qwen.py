"""Qwen2, which includes 2.5, and Qwen3."""

from typing import Any, ClassVar

from ropeway.models.families.family import Config, require
from ropeway.models.families.llama import Llama, with_defaults

_DEFAULTS = {"kv_heads": 32, "hidden": 22_016, "vocabulary": 151_936, "context": 32_768}


class _Qwen(Llama):
    fixed: ClassVar = {**Llama.fixed, "use_sliding_window": (False,)}

    def settings(self, config: Config) -> dict[str, Any]:
        for kind in config.get("layer_types") or ():
            require({"layer_types": kind}, {"layer_types": ["full_attention"]})
        return super().settings(config)


class Qwen2(_Qwen):
    """A Llama with biases on the query, the key and the value."""

    name, architecture = "qwen2", "Qwen2ForCausalLM"
    input_bias = True
    keys: ClassVar = with_defaults(**_DEFAULTS)
    fixed: ClassVar = {k: x for k, x in _Qwen.fixed.items() if k != "attention_bias"}


class Qwen3(_Qwen):
    """A Llama with a norm on each head's query and key."""

    name, architecture = "qwen3", "Qwen3ForCausalLM"
    head_norms = True
    keys: ClassVar = with_defaults(**_DEFAULTS, head_size=128)
