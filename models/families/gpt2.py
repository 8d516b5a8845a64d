"""GPT-2."""

import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

import numpy as np

from ropeway.models.families.family import Decoder, Fused
from ropeway.models.protocols import Arrays, Config, Settings

_ATTENTION = Fused(".c_attn.", (".query.", ".key.", ".value."))
_MASK = re.compile(r".*\.attn\.(masked_)?bias")  # older files store the causal mask


class Gpt2(Decoder):
    """Learnt positions, layer norm, biases and an ungated GELU."""

    name, architecture = "gpt2", "GPT2LMHeadModel"
    rotates = gates = False
    centres = input_bias = output_bias = stores_kernels = True
    keys: ClassVar = {
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "hidden": ("n_inner", None),
        "tie_embeddings": ("tie_word_embeddings", True),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "vocabulary": ("vocab_size", 50_257),
        "context": ("n_positions", 1024),
    }
    fixed = Decoder.fixed | {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }
    names: ClassVar = {
        "embed": "transformer.wte",
        "positions": "transformer.wpe",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    }
    blocks = "transformer.h"
    block_names: ClassVar = {
        "attention_norm": "ln_1",
        **{f"attention.{x}": f"attn.{x}" for x in ("query", "key", "value")},
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    }

    def settings(self, config: Config) -> Settings:
        settings = super().settings(config)
        return settings | {"hidden": settings["hidden"] or 4 * settings["width"]}

    def fused_layers(self, layers: Iterable[str]) -> dict[str, list[str]]:
        groups = _ATTENTION.groups(f"{name}." for name in layers)
        return {whole[:-1]: [part[:-1] for part in parts] for whole, parts in groups.items()}

    def unpacked(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        kept = {_prefixed(name): x for name, x in arrays.items() if not _MASK.fullmatch(name)}
        return _ATTENTION.split(_transposed(kept))

    def packed(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        return _transposed(_ATTENTION.joined(arrays))


def _prefixed(name: str) -> str:
    """Returns an array's name in a model with a head, which OpenAI's own files lack."""
    return name if name.startswith(("transformer.", "lm_head.")) else f"transformer.{name}"


def _transposed(arrays: Arrays) -> Arrays:
    """Transposes the projections, which are [inputs, outputs], unlike PyTorch's linear layers."""
    return {name: x.T if ".c_" in name else x for name, x in arrays.items()}
