"""Qwen2, which includes 2.5, and Qwen3."""

from typing import ClassVar

from ropeway.models.families.family import require
from ropeway.models.families.llama import Llama
from ropeway.models.protocols import Config, Settings


class _Qwen(Llama):
    keys = Llama.keys_with(kv_heads=32, hidden=22_016, vocabulary=151_936, context=32_768)
    fixed = Llama.fixed | {"use_sliding_window": (False,)}

    def settings(self, config: Config) -> Settings:
        for kind in config.get("layer_types") or ():
            require({"layer_types": kind}, {"layer_types": ["full_attention"]})
        return super().settings(config)


class Qwen2(_Qwen):
    """A Llama with biases on the query, the key and the value, whatever its config says."""

    name, architecture = "qwen2", "Qwen2ForCausalLM"
    input_bias = True
    fixed: ClassVar = {key: x for key, x in _Qwen.fixed.items() if key != "attention_bias"}


class Qwen3(_Qwen):
    """A Llama with a norm on each head's query and key."""

    name, architecture = "qwen3", "Qwen3ForCausalLM"
    head_norms = True
    keys = _Qwen.keys_with(head_size=128)
