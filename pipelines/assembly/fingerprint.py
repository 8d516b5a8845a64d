"""A hash of what the user's code does in a step, by which a resume tells harmless edits."""

import hashlib
import operator

import jax

from ropeway.conf.nested import targets_in
from ropeway.devices.replicas import Replicas
from ropeway.pipelines.assembly.batching import make_batches
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.factories import make_schedule
from ropeway.pipelines.assembly.steps import make_step

SHIPPED = "shipped"  # the fingerprint of a step that has none of the user's code
_SECTIONS = {"model", "task", "objective", "optimizer", "optimizers", "schedule", "augment"}
_ANY_LENGTH = 1000  # a resume may lengthen the schedule


def step_fingerprint(assembly: Assembly) -> str:
    """Returns a hash of what the user's code does in a training step, the same on every device."""
    name = "step fingerprint", assembly.experiment.seed if assembly.experiment.augment.own else None
    return assembly.cached("networks", name, lambda: traced_again(assembly))


def traced_again(assembly: Assembly) -> str:
    """Hashes the step as it is lowered for one CPU, and the first batch of an own augmentation.

    Comments and names do not reach that text. Another version of JAX or Ropeway may change it.
    """
    experiment = assembly.experiment
    targets = targets_in(experiment.model_dump(include=_SECTIONS))
    if all(target.startswith(("ropeway.", "optax.")) for target in targets):
        return SHIPPED
    schedule = make_schedule(experiment.schedule.model_copy(update={"horizon": None}), _ANY_LENGTH)
    step = make_step(assembly, schedule, Replicas(1), operator.call)
    step_inputs, batch = make_batches(assembly).first()
    traced = jax.jit(lambda *x: step(*x)).trace(step.state_shapes(), step_inputs, batch)
    digest = hashlib.sha256(traced.lower(lowering_platforms=("cpu",)).as_text().encode())
    for values in jax.tree.leaves(batch) if experiment.augment.own else ():
        digest.update(values.tobytes())
    return digest.hexdigest()
