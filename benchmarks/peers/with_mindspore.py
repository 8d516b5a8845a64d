"""A model as a MindSpore user writes it. `with_mindspore.py MODEL STEPS LR` prints its speed."""

import os
import sys
import time

import mindspore as ms
import numpy as np
from mindspore import nn, ops

BATCH = 32
os.environ.setdefault("DNNL_MAX_CPU_ISA", "AVX2")  # as Ropeway sets it for its ranks
ms.set_device("CPU")


def lenet5() -> nn.Cell:
    return nn.SequentialCell(
        nn.Conv2d(1, 6, 5, pad_mode="valid"),
        nn.ReLU(),
        nn.MaxPool2d(2, 2),
        nn.Conv2d(6, 16, 5, pad_mode="valid"),
        nn.ReLU(),
        nn.MaxPool2d(2, 2),
        nn.Flatten(),
        nn.Dense(400, 120, activation="relu"),
        nn.Dense(120, 84, activation="relu"),
        nn.Dense(84, 10),
    )


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Cell:
    conv = nn.Conv2d(inputs, outputs, size, stride, pad_mode="pad", padding=size // 2)
    return nn.SequentialCell(conv, nn.BatchNorm2d(outputs))


class Block(nn.Cell):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            conv_norm(inputs, outputs, 3, stride),
            conv_norm(outputs, outputs, 3),
        )
        self.shortcut = conv_norm(inputs, outputs, 1, stride) if stride > 1 else None

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        y = self.second(ops.relu(self.first(x)))
        return ops.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class GlobalMean(nn.Cell):
    def construct(self, x: ms.Tensor) -> ms.Tensor:
        return x.mean((2, 3))


def resnet20() -> nn.Cell:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Block, widths, widths[1:])
    return nn.SequentialCell(
        conv_norm(3, 16, 3), nn.ReLU(), *blocks, GlobalMean(), nn.Dense(64, 10)
    )


MODEL, STEPS, RATE = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
make, channels = {"lenet5": (lenet5, 1), "resnet20": (resnet20, 3)}[MODEL]
network = make().set_train()
criterion = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
optimizer = nn.Momentum(network.trainable_params(), RATE, 0.9)
loss_and_gradients = ms.value_and_grad(
    nn.WithLossCell(network, criterion), None, optimizer.parameters
)


@ms.jit
def step(images: ms.Tensor, labels: ms.Tensor) -> ms.Tensor:
    loss, gradients = loss_and_gradients(images, labels)
    optimizer(gradients)
    return loss


def train(steps: int) -> None:
    for index in range(steps):
        loss = step(ms.Tensor(IMAGES[index % len(IMAGES)]), ms.Tensor(LABELS[index % len(LABELS)]))
    loss.asnumpy()


random = np.random.default_rng(0)
IMAGES = random.standard_normal((32, BATCH, channels, 32, 32), np.float32)
LABELS = random.integers(0, 10, (32, BATCH), np.int32)
train(3)
started = time.perf_counter()
train(STEPS)
print(STEPS * BATCH / (time.perf_counter() - started))
