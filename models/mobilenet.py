"""MobileNetV2, with the same layers as timm's, so that timm's weights load."""

from typing import Annotated

import jax
from annotated_types import Le
from flax import nnx

from ropeway.models.blocks import Block, Body, ConvNorm, identity, unit_names
from ropeway.models.layers import as_images, image_shape
from ropeway.ranges import Count, Fraction

_STEM, _FEATURES = 32, 1280  # the channels after the first and the last convolution
# Each stage's expansion, channels, blocks and stride, from Sandler et al. (2018).
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class MobileNetV2(nnx.Module):
    """The MobileNetV2 of Sandler et al. (2018), built from inverted residual blocks."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        *,
        dropout: Fraction,
        stages: Annotated[Count, Le(7)] = 7,
        rngs: nnx.Rngs,
    ) -> None:
        stem = ConvNorm(image_shape(input_shape)[-1], _STEM, 3, nnx.relu6, stride=2, rngs=rngs)
        made, inputs = [], _STEM
        for expansion, outputs, blocks, stride in _STAGES[:stages]:
            stage = []
            for step in [stride] + [1] * (blocks - 1):
                stage.append(_inverted_residual(inputs, outputs, expansion, step, rngs))
                inputs = outputs
            made.append(stage)
        widening = Block([ConvNorm(inputs, _FEATURES, 1, nnx.relu6, rngs=rngs)], None)
        self.body = Body(stem, [*made, [widening]], pool=False)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(_FEATURES, num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        features = self.body(as_images(inputs))  # [batch, 1280]
        return self.head(self.dropout(features))  # [batch, classes]

    def torch_names(self) -> dict[str, str]:
        """Returns each layer's name in timm."""
        names = {"head": "classifier"} | unit_names("body.stem", "conv_stem", "bn1")
        count = len(self.body.stages) - 1
        names |= unit_names(f"body.stages.{count}.0.units.0", "conv_head", "bn2")
        for stage, (expansion, _, blocks, _) in enumerate(_STAGES[:count]):
            convs = ("pw", "dw", "pwl") if expansion > 1 else ("dw", "pw")
            for place in (f"{stage}.{block}" for block in range(blocks)):
                for unit, conv in enumerate(convs):
                    theirs = f"blocks.{place}.conv_{conv}", f"blocks.{place}.bn{unit + 1}"
                    names |= unit_names(f"body.stages.{place}.units.{unit}", *theirs)
        return names


def _inverted_residual(
    inputs: int, outputs: int, expansion: int, stride: int, rngs: nnx.Rngs
) -> Block:
    """Returns a block that widens the channels, convolves them depthwise, and narrows them."""
    wide = inputs * expansion
    units = [ConvNorm(inputs, wide, 1, nnx.relu6, rngs=rngs)] if expansion > 1 else []
    units.append(ConvNorm(wide, wide, 3, nnx.relu6, stride=stride, groups=wide, rngs=rngs))
    units.append(ConvNorm(wide, outputs, 1, rngs=rngs))
    keeps_shape = inputs == outputs and stride == 1
    return Block(units, identity if keeps_shape else None)
