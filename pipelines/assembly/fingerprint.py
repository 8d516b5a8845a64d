"""A hash of what the user's code does in a step, by which a resume tells harmless edits."""

import hashlib

import jax

from ropeway.conf.nested import targets_in
from ropeway.conf.schema import Experiment
from ropeway.pipelines.assembly.factories import make_optimizer, make_schedule
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.network import Network
from ropeway.pipelines.training.step import TrainStep
from ropeway.pipelines.training.trainable import decayed_names

SHIPPED = "shipped"  # the fingerprint of a step that has none of the user's code
_SECTIONS = {"model", "task", "objective", "optimizer", "schedule", "augment"}
_ANY_LENGTH = 1000  # a resume may lengthen the schedule


def step_fingerprint(experiment: Experiment, network: Network, task: Task, batches: Batches) -> str:
    """Hashes the step as it is lowered for one CPU, and the first batch of an own augmentation.

    Comments and names do not reach that text. Another version of JAX or Ropeway may change it.
    """
    targets = targets_in(experiment.model_dump(include=_SECTIONS))
    if all(target.startswith(("ropeway.", "optax.")) for target in targets):
        return SHIPPED
    schedule = make_schedule(experiment.schedule.model_copy(update={"horizon": None}), _ANY_LENGTH)
    optimizer = make_optimizer(experiment.optimizer, decayed_names(network))
    step, (step_inputs, batch) = TrainStep(network, task, optimizer, schedule), batches.first()
    traced = jax.jit(lambda *x: step(*x)).trace(step.state_shapes(), step_inputs, batch)
    digest = hashlib.sha256(traced.lower(lowering_platforms=("cpu",)).as_text().encode())
    for values in jax.tree.leaves(batch) if experiment.augment.own else ():
        digest.update(values.tobytes())
    return digest.hexdigest()
