"""Mistral."""

from ropeway.models.families.llama import Llama


class Mistral(Llama):
    """A Llama whose attention may reach back only over a sliding window."""

    name, architecture = "mistral", "MistralForCausalLM"
    keys = Llama.keys_with(kv_heads=8, hidden=14_336, context=131_072) | {
        "sliding_window": ("sliding_window", 4096)
    }
