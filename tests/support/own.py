"""What a user would write in a module of their own."""

import os
import resource
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway import Logged, Validated


class Plain(nnx.Module):
    """Stock layers that no built-in model has, with batch norm and dropout."""

    def __init__(self, input_shape, num_classes, rngs):
        self.conv = nnx.Conv(input_shape[-1], 4, (3, 3), use_bias=False, rngs=rngs)
        self.batch_norm = nnx.BatchNorm(4, rngs=rngs)
        self.depthwise = nnx.Conv(4, 4, (3, 3), feature_group_count=4, kernel_dilation=2, rngs=rngs)
        self.strided = nnx.Conv(8, 6, (3, 3), strides=2, rngs=rngs)
        self.layer_norm = nnx.LayerNorm(6, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(6, num_classes, rngs=rngs)

    def __call__(self, x):
        x = nnx.gelu(self.batch_norm(self.conv(x)))
        x = jnp.concatenate([nnx.max_pool(x, (2, 2), (2, 2)), nnx.avg_pool(x, (2, 2), (2, 2))], -1)
        x = jnp.concatenate([x[..., :4], nnx.silu(self.depthwise(x[..., 4:]))], -1)
        x = self.dropout(nnx.tanh(self.layer_norm(self.strided(x))))
        return self.head(x.mean(axis=(1, 2)))


PLAIN = "model=mlp model._target_=tests.support.own.Plain ~model.hidden ~model.dropout"


def mean_loss(logits, targets):
    return ((logits - targets) ** 2).mean()


def invert(inputs, random):
    return 1 - inputs


def doubt(labels, probabilities):
    return 1 - probabilities[np.arange(len(labels)), labels].mean()


class StopAt:
    def __init__(self, step: int):
        self.step = step

    def __call__(self, event):
        return event.step >= self.step


class StopOn:
    """Stops at one kind of event, at exactly one step."""

    def __init__(self, event: str, step: int):
        self.event, self.step = event, step

    def __call__(self, event):
        return (type(event).__name__, event.step) == (self.event, self.step)


class SignalAt:
    """Sends its own process a signal, once in each working folder."""

    def __init__(self, step: int, number: int):
        self.step, self.number = step, number

    def __call__(self, event):
        if isinstance(event, Logged) and event.step == self.step and not Path("signalled").exists():
            Path("signalled").touch()
            os.kill(os.getpid(), self.number)


def signal_at(step, number):
    return callback(SignalAt, step=step, number=int(number))


class Exotic(nnx.Module):
    """Has operations that only JAX's own devices run."""

    def __init__(self, input_shape, num_classes, rngs):
        self.head = nnx.Linear(int(np.prod(input_shape)), num_classes, rngs=rngs)
        self.running_product = RunningProduct()

    def __call__(self, x):
        return self.head(self.running_product(jnp.sort(x.reshape(len(x), -1))))


class RunningProduct(nnx.Module):
    def __call__(self, x):
        return x.cumprod(axis=1)


class FullDiskAt:
    """From a step on, the system refuses to let this process write any large file."""

    def __init__(self, step: int):
        self.step = step

    def __call__(self, event):
        if event.step == self.step:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


class WaitAt:
    """Holds training at a step until a file named `go` exists."""

    def __init__(self, step: int):
        self.step = step

    def __call__(self, event):
        if isinstance(event, Logged) and event.step == self.step:
            Path("waiting").touch()
            while not Path("go").exists():
                time.sleep(0.05)


class Chat:
    def __init__(self, token: str = "", room: str = ""):
        self.token, self.room = token, room

    def __call__(self, event):
        pass


class CrashAtSeed:
    """Ends its process without a word, as a fault in native code would."""

    def __init__(self, run):
        self.doomed = any(x.get("values", {}).get("seed") == "13" for x, _ in run.journal.read())

    def __call__(self, event):
        if self.doomed:
            os._exit(9)


def callback(kind, **settings):
    keys = {"_target_": f"{kind.__module__}.{kind.__name__}", **settings}
    return " ".join(f"+callbacks.test.{key}={value}" for key, value in keys.items())


def keywords(**given):
    return given


class Gap:
    """Needs a step's training loss at its validation."""

    def __init__(self, run):
        self.run, self.losses = run, {}

    def __call__(self, event):
        if isinstance(event, Logged):
            self.losses[event.step] = event.metrics["loss"]
        elif isinstance(event, Validated):
            self.run.metrics({"gap": event.metrics["loss"] - self.losses[event.step]}, event.step)


def stop_from(event, step: int):
    return event.step >= step
