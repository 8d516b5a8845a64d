"""A user's own code, which `make_fixtures.py` copies into each release's fixtures."""

import json
import os
import signal
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import ropeway


def sensors():
    """Returns examples [time, features], in thousands, ones and tenths, with an amount for each."""
    values = np.random.RandomState(0).normal(size=(120, 5, 3))
    inputs = values * [1000, 1, 0.1] + [5000, 0, 0]
    amounts = 40 + 10 * values.mean(axis=1).sum(axis=1)
    return ropeway.Source(ropeway.Examples(inputs.astype(np.float32), amounts.astype(np.float32)))


class Amount(ropeway.Task):
    """Learns an amount from noisy inputs. It predicts right only with what it has measured."""

    def __init__(self, noise, mean, std):
        self.noise, self.mean, self.std = noise, mean, std

    @staticmethod
    def measure(data):
        return {"mean": float(data.train.labels.mean()), "std": float(data.train.labels.std())}

    def losses(self, model, batch, keys, training):
        inputs = batch["inputs"]
        if training:
            inputs += self.noise * jax.vmap(lambda x: jax.random.normal(x, inputs.shape[1:]))(keys)
        error = (batch["labels"] - self.mean) / self.std - model(inputs)[:, 0]
        return {"loss": jnp.log(jnp.cosh(error)), "mae": self.std * abs(error)}

    def predict(self, model, inputs):
        return {"amount": self.mean + self.std * model(inputs)[:, 0]}


class Normed(nnx.Module):
    """Reads the mean over time, with batch norm and dropout."""

    def __init__(self, input_shape, num_outputs, rngs):
        self.dense = nnx.Linear(input_shape[-1], 6, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(6, momentum=0.8, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(6, num_outputs, rngs=rngs)

    def __call__(self, series):
        return self.head(self.dropout(nnx.tanh(self.norm(self.dense(series.mean(axis=1))))))


class CtrlC:
    """Interrupts the command at the step that `ctrl_c.json` names. Without it, does nothing."""

    def __call__(self, event):
        file = Path("ctrl_c.json")
        if not isinstance(event, ropeway.Settled) or not file.exists():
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
