import jax
from flax import nnx

from ropeway.conf.ranges import Count, Fraction, Positive
from ropeway.models.layers import as_images, image_shape, relu_init


class ResNetBlock(nnx.Module):
    """Max-pooling, one residual 1×1 convolution with batch norm, a global mean and a dense head.

    A 3×3 convolution, the stem, first brings other inputs to `channels`.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        *,
        channels: Count,
        norm_momentum: Fraction,
        norm_epsilon: Positive,
        rngs: nnx.Rngs,
    ) -> None:
        in_channels = image_shape(input_shape)[-1]
        self.stem = (
            nnx.Conv(
                in_channels, channels, (3, 3), use_bias=False, kernel_init=relu_init, rngs=rngs
            )
            if in_channels != channels
            else None
        )
        self.conv = nnx.Conv(channels, channels, (1, 1), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(channels, momentum=norm_momentum, epsilon=norm_epsilon, rngs=rngs)
        self.head = nnx.Linear(channels, num_classes, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[batch, ...] -> logits [batch, classes]"""
        x = as_images(inputs)
        if self.stem is not None:
            x = nnx.relu(self.stem(x))
        x = nnx.max_pool(x, (3, 3), (2, 2), "SAME")
        x = nnx.relu(x + self.norm(self.conv(x)))
        return self.head(x.mean(axis=(1, 2)))
