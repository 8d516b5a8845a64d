"""The text encoders: BERT, and DistilBERT, RoBERTa and XLM-R, which follow it."""

from typing import ClassVar

from ropeway.models.families.family import Encoder
from ropeway.models.protocols import Config, Settings


class Bert(Encoder):
    """Word, position and segment embeddings, and a layer norm after each residual."""

    name, architecture, prefix = "bert", "Bert", "bert"
    classifier = "bert.pooler.dense", "classifier"
    keys: ClassVar = {
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "hidden": ("intermediate_size", 3072),
        "norm_epsilon": ("layer_norm_eps", 1e-12),
        "vocabulary": ("vocab_size", 30_522),
        "positions": ("max_position_embeddings", 512),
        "segments": ("type_vocab_size", 2),
    }
    fixed = Encoder.fixed | {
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


class Roberta(Bert):
    """BERT with one segment, and positions that count from after the padding's id."""

    name, architecture, prefix = "roberta", "Roberta", "roberta"
    counts_from_padding = True
    classifier = "classifier.dense", "classifier.out_proj"
    keys = Bert.keys_with(vocabulary=50_265)


class XlmRoberta(Roberta):
    """RoBERTa for a hundred languages."""

    name, architecture = "xlm-roberta", "XLMRoberta"
    keys = Bert.keys


class DistilBert(Bert):
    """BERT without segments, and with other names."""

    name, architecture, prefix = "distilbert", "DistilBert", "distilbert"
    classifier = "pre_classifier", "classifier"
    pooler = "relu"
    keys: ClassVar = {
        "layers": ("n_layers", 6),
        "width": ("dim", 768),
        "heads": ("n_heads", 12),
        "hidden": ("hidden_dim", 3072),
        "vocabulary": ("vocab_size", 30_522),
        "positions": ("max_position_embeddings", 512),
    }
    fixed = Encoder.fixed | {"activation": ("gelu",)}
    blocks = "transformer.layer"
    block_names: ClassVar = {
        **{f"attention.{x}": f"attention.{x[0]}_lin" for x in ("query", "key", "value")},
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    }

    def settings(self, config: Config) -> Settings:
        return super().settings(config) | {"norm_epsilon": 1e-12}
