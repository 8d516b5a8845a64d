"""GPT-2."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from ropeway.models.families.family import Arrays, Config, Decoder

_FUSED = ".c_attn."
_PARTS = ".query.", ".key.", ".value."
_MASK = re.compile(r".*\.attn\.(masked_)?bias")  # older files store the causal mask


class Gpt2(Decoder):
    """Learnt positions, layer norm, biases and an ungated GELU."""

    name, architecture = "gpt2", "GPT2LMHeadModel"
    rotates = gates = False
    centres = input_bias = output_bias = True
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
    fixed: ClassVar = {
        **Decoder.fixed,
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
    blocks, stores_kernels = "transformer.h", True
    block_names: ClassVar = {
        "attention_norm": "ln_1",
        **{f"attention.{x}": f"attn.{x}" for x in ("query", "key", "value")},
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    }

    def settings(self, config: Config) -> dict[str, Any]:
        settings = super().settings(config)
        return settings | {"hidden": settings["hidden"] or 4 * settings["width"]}

    def fused_layers(self, layers: Iterable[str]) -> dict[str, list[str]]:
        queries = [f"{name}." for name in layers if _PARTS[0] in f"{name}."]
        return {
            x.replace(_PARTS[0], _FUSED)[:-1]: [x.replace(_PARTS[0], part)[:-1] for part in _PARTS]
            for x in queries
        }

    def unpacked(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        found: Arrays = {}
        for stored, x in self._transposed(arrays).items():
            is_whole = stored.startswith(("transformer.", "lm_head."))  # OpenAI's lack the prefix
            name = stored if is_whole else f"transformer.{stored}"
            if _FUSED in name:
                thirds = zip(_PARTS, np.array_split(x, 3), strict=True)
                found |= {name.replace(_FUSED, part): third for part, third in thirds}
            elif not _MASK.fullmatch(name):
                found[name] = x
        return found

    def packed(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        fused = {
            name.replace(_PARTS[0], _FUSED): np.concatenate(
                [arrays[name.replace(_PARTS[0], part)] for part in _PARTS]
            )
            for name in arrays
            if _PARTS[0] in name
        }
        others = {name: x for name, x in arrays.items() if not any(y in name for y in _PARTS)}
        return self._transposed(others | fused)

    @staticmethod
    def _transposed(arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Its projections are stored [inputs, outputs], unlike PyTorch's linear layers."""
        return {name: x.T if ".c_" in name else x for name, x in arrays.items()}
