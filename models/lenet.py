"""LeNet5, the small convolutional network for digits."""

import math

import jax
from flax import nnx

from ropeway.models.layers import as_images, image_shape
from ropeway.ranges import Count

KERNEL = 5
SMALLEST_UNPADDED_SIDE = 28  # two unpadded convolutions would leave too little of a smaller image


class LeNet5(nnx.Module):
    """LeNet-5: two rounds of convolution, ReLU and max-pooling, then three dense layers."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        *,
        channels: tuple[Count, Count],
        hidden: tuple[Count, Count],
        rngs: nnx.Rngs,
    ) -> None:
        *sides, in_channels = image_shape(input_shape)
        self.padding = "VALID" if min(sides) >= SMALLEST_UNPADDED_SIDE else "SAME"

        def conv(inputs: int, outputs: int) -> nnx.Conv:
            return nnx.Conv(
                inputs, outputs, (KERNEL, KERNEL), padding=self.padding, use_bias=False, rngs=rngs
            )

        self.conv1 = conv(in_channels, channels[0])
        self.conv2 = conv(channels[0], channels[1])
        area = math.prod(self._side_after_round(self._side_after_round(side)) for side in sides)
        self.dense1 = nnx.Linear(area * channels[1], hidden[0], rngs=rngs)
        self.dense2 = nnx.Linear(hidden[0], hidden[1], rngs=rngs)
        self.head = nnx.Linear(hidden[1], num_classes, rngs=rngs)

    def _side_after_round(self, side: int) -> int:
        return (side - KERNEL + 1) // 2 if self.padding == "VALID" else math.ceil(side / 2)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        x = as_images(inputs)  # [batch, height, width, channels]
        for conv in (self.conv1, self.conv2):
            x = conv(x)  # [batch, h, w, c]
            # ReLU commutes with max-pooling, so pooling first leaves ReLU a quarter of the work.
            x = nnx.relu(nnx.max_pool(x, (2, 2), (2, 2), self.padding))  # [batch, h/2, w/2, c]
        x = x.reshape(len(x), -1)  # [batch, area * channels[1]]
        x = nnx.relu(self.dense1(x))  # [batch, hidden[0]]
        x = nnx.relu(self.dense2(x))  # [batch, hidden[1]]
        return self.head(x)  # [batch, classes]
