"""A user's own code, which `make_fixtures.py` copies into each release's fixtures."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np
from flax import nnx

from ropeway.pipelines.data.source import Examples, Source
from ropeway.pipelines.training.events import Settled


def sensors():
    """Returns examples [time, features], with one feature in thousands and one in tenths."""
    random = np.random.RandomState(0)
    labels = np.arange(120) % 3
    values = random.normal(labels[:, None, None], 1, (120, 5, 3))
    inputs = values * [1000, 1, 0.1] + [5000, 0, 0]
    return Source(Examples(inputs.astype(np.float32), labels), ("low", "middle", "high"))


class Attention(nnx.Module):
    """Attends over an image's rows. Its biases have two axes, and start far from zero."""

    def __init__(self, input_shape, num_classes, rngs):
        width = input_shape[1]
        self.attention = nnx.MultiHeadAttention(
            2, width, decode=False, bias_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, images):
        rows = images[..., 0]
        return self.head((rows + self.attention(rows)).mean(axis=1))


class Normed(nnx.Module):
    """Classifies a table's rows, with batch norm and dropout."""

    def __init__(self, input_shape, num_classes, rngs):
        self.dense = nnx.Linear(input_shape[0], 6, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(6, momentum=0.8, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(6, num_classes, rngs=rngs)

    def __call__(self, rows):
        return self.head(self.dropout(nnx.tanh(self.norm(self.dense(rows)))))


class CtrlC:
    """Interrupts the command at the step that `ctrl_c.json` names. Without it, does nothing."""

    def __call__(self, event):
        file = Path("ctrl_c.json")
        if not isinstance(event, Settled) or not file.exists():
            return
        request = json.loads(file.read_text())
        if event.step != request["step"]:
            return
        if request["runs_to_spare"]:
            file.write_text(json.dumps(request | {"runs_to_spare": request["runs_to_spare"] - 1}))
            return
        file.unlink()
        os.kill(request["process"], signal.SIGINT)
        time.sleep(3)  # a sweep's leader passes the signal on to this worker
