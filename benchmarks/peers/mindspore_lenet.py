"""LeNet5 as a MindSpore user writes it. Prints images a second over the given number of steps."""

import os
import sys
import time

import mindspore as ms
import numpy as np
from mindspore import nn

BATCH = 32
os.environ.setdefault("DNNL_MAX_CPU_ISA", "AVX2")  # as Ropeway sets it for its ranks
ms.set_device("CPU")
network = nn.SequentialCell(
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
criterion = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
optimizer = nn.Momentum(network.trainable_params(), 0.01, 0.9)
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
IMAGES = random.standard_normal((32, BATCH, 1, 32, 32), np.float32)
LABELS = random.integers(0, 10, (32, BATCH), np.int32)
train(5)
started = time.perf_counter()
train(int(sys.argv[1]))
print(int(sys.argv[1]) * BATCH / (time.perf_counter() - started))
