"""The Vision Transformer of Dosovitskiy et al., with the same layers as timm's."""

import functools
import json
import math
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway.models.attention import SelfAttention, small_init
from ropeway.models.families.family import Fused
from ropeway.models.layers import Layer, apply_blocks, as_images, dropout_layer, image_shape
from ropeway.models.protocols import Arrays, Config, Settings
from ropeway.ranges import Count, Fraction

_PATCHES_PER_SIDE = 8  # if model.patch is not set
_TIMM_SIZES = {  # the layers, the width and the heads
    "tiny": (12, 192, 3),
    "small": (12, 384, 6),
    "base": (12, 768, 12),
    "large": (24, 1024, 16),
}
_TIMM_BLOCK = {
    "attention_norm": "norm1",
    "attention.query": "attn.q",
    "attention.key": "attn.k",
    "attention.value": "attn.v",
    "attention.output": "attn.proj",
    "mlp_norm": "norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
_TIMM_ATTENTION = Fused(".qkv.", (".q.", ".k.", ".v."))
_LECUN = nnx.initializers.lecun_normal()  # Flax's default, which also trains with plain SGD
_layer_norm = functools.partial(nnx.LayerNorm, epsilon=1e-6)


class Block(nnx.Module):
    """A pre-norm transformer block: attention and a feed-forward layer, each with a residual."""

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        dropout: Layer,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention_norm = _layer_norm(width, rngs=rngs)
        self.attention = SelfAttention(
            width, heads, input_bias=True, output_bias=True, init=_LECUN, rngs=rngs
        )
        self.mlp_norm = _layer_norm(width, rngs=rngs)
        self.up = nnx.Linear(width, hidden, rngs=rngs)
        self.down = nnx.Linear(hidden, width, rngs=rngs)
        self.dropout = dropout

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, tokens, width] -> [batch, tokens, width]"""
        x += self.dropout(self.attention(self.attention_norm(x)))
        hidden = nnx.gelu(self.up(self.mlp_norm(x)), approximate=False)  # [batch, tokens, hidden]
        return x + self.dropout(self.down(hidden))


class Encoder(nnx.Module):
    """A ViT without its head. It reads a class token and an image's patches as one sequence."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        patch: int,
        width: int,
        blocks: list[Block],
        remat: bool,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        tokens = 1 + math.ceil(shape[0] / patch) * math.ceil(shape[1] / patch)
        self.patches = nnx.Conv(shape[2], width, (patch, patch), patch, rngs=rngs)
        self.class_token = nnx.Param(jnp.zeros((1, 1, width)))
        # Positions start as large as the patch embeddings. At timm's scale of 0.02, a short
        # training barely learns to use them.
        self.positions = nnx.Param(jax.random.normal(rngs.params(), (1, tokens, width)))
        self.blocks = nnx.List(blocks)
        self.remat = remat
        self.norm = _layer_norm(width, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """[batch, image height, image width, channels] -> the class token [batch, width]"""
        x = self.patches(images)  # [batch, rows, columns, width]
        x = x.reshape(len(x), -1, x.shape[-1])  # [batch, patches, width]
        token = jnp.broadcast_to(self.class_token[...], (len(x), 1, x.shape[-1]))
        x = jnp.concatenate([token, x], axis=1) + self.positions[...]  # [batch, tokens, width]
        x = apply_blocks(self.blocks, x, remat=self.remat)  # [batch, tokens, width]
        return self.norm(x[:, 0])  # [batch, width]


class Vit(nnx.Module):
    """A transformer over an image's patches, with a linear head on its class token."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_outputs: int,
        *,
        patch: Count | None = None,
        layers: Count = 4,
        width: Count = 64,
        heads: Count = 4,
        hidden: Count | None = None,
        dropout: Fraction = 0.0,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        shape = image_shape(input_shape)
        patch = patch or max(2, math.ceil(max(shape[:2]) / _PATCHES_PER_SIDE))
        blocks = [
            Block(width, heads, hidden or 4 * width, dropout_layer(dropout, rngs), rngs=rngs)
            for _ in range(layers)
        ]
        self.body = Encoder(shape, patch, width, blocks, remat, rngs=rngs)
        self.head = nnx.Linear(width, num_outputs, kernel_init=small_init, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        features = self.body(as_images(inputs))  # [batch, width]
        return self.head(features)  # [batch, classes]

    # Conversion to and from timm's format, as in `protocols`.

    @staticmethod
    def options_from(config: Config) -> Settings:
        """Returns the settings for a config.json. A `ValueError` names what is not implemented."""
        name = config.get("architecture")
        if not (found := re.fullmatch(rf"vit_({'|'.join(_TIMM_SIZES)})_patch(\d+)_\d+", str(name))):
            raise ValueError(f"architecture={json.dumps(name)}")
        for key, default in ("global_pool", "token"), ("model_args", {}):
            if config.get(key, default) != default:
                raise ValueError(f"{key}={json.dumps(config[key])}")
        layers, width, heads = _TIMM_SIZES[found[1]]
        sizes = {"layers": layers, "width": width, "heads": heads, "hidden": 4 * width}
        return sizes | {"patch": int(found[2])}

    def torch_names(self) -> dict[str, str]:
        """Returns each layer's name in timm."""
        return {
            "body.patches": "patch_embed.proj",
            "body.class_token": "cls_token",
            "body.positions": "pos_embed",
            "body.norm": "norm",
        } | {
            f"body.blocks.{index}.{ours}": f"blocks.{index}.{theirs}"
            for index in range(len(self.body.blocks))
            for ours, theirs in _TIMM_BLOCK.items()
        }

    def torch_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Returns timm's arrays, with each fused `qkv` projection split into `q`, `k` and `v`."""
        return _TIMM_ATTENTION.split(arrays)

    def stored_arrays(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        """Reverses `torch_arrays`."""
        return _TIMM_ATTENTION.joined(arrays)
