"""The training core, used as from a notebook: with no config, store or terminal."""

import json
import subprocess
import sys

SCRIPT = """
import json, sys
import numpy as np, optax
from flax import nnx

from ropeway import Examples, Source, Task, Validated
from ropeway.devices.hosts.rendezvous import ALONE
from ropeway.devices.xla import cpu
from ropeway.pipelines.data.fields.preprocessing import Preprocessing
from ropeway.pipelines.data.splitting import split_source
from ropeway.pipelines.training import loop
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.evaluation import Evaluator
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.programs import Trainer
from ropeway.pipelines.training.step import TrainStep

class Line(Task):
    def losses(self, model, batch):
        return {"loss": (model(batch["inputs"])[:, 0] - batch["labels"]) ** 2}

x = np.random.default_rng(0).normal(size=(200, 2)).astype("f4")
source = Source(Examples(x, x @ [2.0, -3.0] + 1))
data = split_source(source, val_fraction=0.2, test_fraction=0, seed=0, limit=None)
unchanged = Preprocessing((2,), (2,), kind="tokens")
network = Network(lambda rngs: nnx.Linear(2, 1, rngs=rngs), unchanged)
target = cpu(replicas=1, threads=None, deterministic=False, hosts=ALONE)
step = TrainStep(network, Line(), optax.sgd(0.1))
batches = Batches(data.train, batch_size=16, total_steps=100)
trainer = Trainer(target, step, batches)
evaluator = Evaluator(Line(), target, network, data.val, 16)
trainer.start(step.initial_state(network.initial_weights(seed=0)))
validation = loop.Validation(lambda weights: evaluator(weights, data.val).means, every=50)
events = list(loop.train(trainer, batches, loop.Progress(), validation))
print(json.dumps({
    "validated": [x.step for x in events if isinstance(x, Validated)],
    "params": {k: x.ravel().round(4).tolist() for k, x in trainer.read().weights.params.items()},
    "modules": list(sys.modules),
}))
"""


def test_it_trains_without_hydra_or_mlflow():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["validated"], found["params"]) == ([50, 100], {"bias": [1], "kernel": [2, -3]})
    unwanted = {"hydra", "omegaconf", "mlflow", "ropeway.pipelines.reports.terminal"}
    assert unwanted.isdisjoint(found["modules"])
