"""The text encoders: BERT, and DistilBERT, RoBERTa and XLM-R, which follow it."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ropeway.models.families.family import Arrays, Config, Family

SENTENCE_KEY = "sentence_transformers"  # under which a config has what that library's files add
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}  # of layer norm, as TensorFlow named them


class Bert(Family):
    """Word, position and segment embeddings, and a layer norm after each residual."""

    name, architecture = "bert", "Bert"
    prefix: ClassVar = "bert"  # of the encoder's arrays, in a model that has a head
    counts_from_padding: ClassVar = False  # whether the first position is the padding's id plus 1
    pooler: ClassVar = "tanh"  # the activation of its classifier's hidden layer
    classifier: ClassVar = "bert.pooler.dense", "classifier"  # that layer's name, and the last's
    keys: ClassVar[Mapping[str, tuple[str, Any]]] = {
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "hidden": ("intermediate_size", 3072),
        "norm_epsilon": ("layer_norm_eps", 1e-12),
        "vocabulary": ("vocab_size", 30_522),
        "positions": ("max_position_embeddings", 512),
        "segments": ("type_vocab_size", 2),
    }
    fixed: ClassVar = {
        **Family.fixed,
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
    }
    names: ClassVar = {
        "words": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "segments": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
    }
    blocks = "encoder.layer"
    block_names: ClassVar = {
        **{f"attention.{x}": f"attention.self.{x}" for x in ("query", "key", "value")},
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }

    def settings(self, config: Config) -> dict[str, Any]:
        # Whatever head it was published with is left behind.
        settings = super().settings({**config, "architectures": None})
        sentence = config.get(SENTENCE_KEY, {})
        if unknown := sentence.get("unknown"):
            raise ValueError(f"a sentence-transformers module beside it ({unknown})")
        return settings | {name: sentence.get(name) for name in ("pooling", "normalize")}

    def longest(self, config: Config) -> int:
        """Returns the most tokens that the model was made to read."""
        positions = config.get(*self.keys["positions"])
        positions -= self.counts_from_padding * (config.get("pad_token_id", 1) + 1)
        return min(positions, config.get(SENTENCE_KEY, {}).get("length") or positions)

    def unpacked(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        found = {}
        for name, x in arrays.items():
            layer, _, leaf = name.removeprefix(f"{self.prefix}.").rpartition(".")
            if layer.startswith((*self.names.values(), self.blocks)):
                found[f"{self.prefix}.{layer}.{_OLD_LEAVES.get(leaf, leaf)}"] = x
        return found


class Roberta(Bert):
    """BERT with one segment, and positions that count from after the padding's id."""

    name, architecture, prefix = "roberta", "Roberta", "roberta"
    counts_from_padding = True
    classifier = "classifier.dense", "classifier.out_proj"
    keys: ClassVar = {**Bert.keys, "vocabulary": ("vocab_size", 50_265)}


class XlmRoberta(Roberta):
    """RoBERTa for a hundred languages."""

    name, architecture = "xlm-roberta", "XLMRoberta"


class DistilBert(Bert):
    """BERT without segments, and with other names."""

    name, architecture, prefix = "distilbert", "DistilBert", "distilbert"
    pooler, classifier = "relu", ("pre_classifier", "classifier")
    keys: ClassVar = {
        "layers": ("n_layers", 6),
        "width": ("dim", 768),
        "heads": ("n_heads", 12),
        "hidden": ("hidden_dim", 3072),
        "vocabulary": ("vocab_size", 30_522),
        "positions": ("max_position_embeddings", 512),
    }
    fixed: ClassVar = {**Family.fixed, "activation": ("gelu",)}
    blocks = "transformer.layer"
    block_names: ClassVar = {
        **{f"attention.{x}": f"attention.{x[0]}_lin" for x in ("query", "key", "value")},
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    }

    def settings(self, config: Config) -> dict[str, Any]:
        return super().settings(config) | {"norm_epsilon": 1e-12}
