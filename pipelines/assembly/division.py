"""Keeps the promise that the division of a batch does not change an experiment."""

from dataclasses import replace

import numpy as np

from ropeway.conf.nested import is_users_target, targets_in
from ropeway.devices.replicas import Replicas
from ropeway.errors import UserError
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.training.mixing import Mixing, WithoutDropout

_TRIED_EXAMPLES = 16
_ACCEPT = "train.allow_inexact=true accepts the difference."


def require_exact(assembly: Assembly, replicas: int) -> None:
    """Refuses to train in pieces if that would give another result than one device does."""
    train = assembly.experiment.train
    if train.allow_inexact or replicas * train.accumulate == 1:
        return
    if not (mixing := _mixing(assembly, training=True)):
        return
    signs = mixing.signs
    for setting, count, division in (
        ("train.accumulate", train.accumulate, Replicas(1, microbatches=2)),
        ("parallel.devices", replicas, Replicas(2)),
    ):
        if count == 1:
            continue
        if signs.draws:
            raise UserError(
                f"The model draws random numbers outside nnx.Dropout, which {setting}={count} "
                f"would change. Draw from the task's `keys` instead. {_ACCEPT}"
            )
        cure = "Set it to 1, as a microbatch cannot see the others"
        if is_on_devices := division.count > 1:
            cure = "Pass what is mixed through ropeway.gather first, or use one device"
        if (signs.gathers and not is_on_devices) or (signs.mixes and not signs.gathers):
            changed: str | None = "loss"
        else:
            changed = _difference(assembly, mixing, division) if signs.may_mix else None
            undropped = replace(mixing, randomness=WithoutDropout)
            if changed and not _difference(assembly, undropped, division):
                raise UserError(
                    f"Dropout is given other rows than the batch's own, so {setting}={count} would "
                    "change its masks. Call the model once for each view of the batch, and before "
                    f"any ropeway.gather. {_ACCEPT}"
                )
        if changed:
            raise UserError(
                f"The task or the model mixes the examples of a batch, so {setting}={count} would "
                f"change the {changed}. {cure}. {_ACCEPT}"
            )


def needs_whole_batches(assembly: Assembly, replicas: int) -> bool:
    """Returns whether a score may depend on which examples share a batch, padding included."""
    if not (mixing := _mixing(assembly, training=False)):
        return False
    signs = mixing.signs
    if signs.draws or signs.mixes or signs.gathers or replicas == 1:
        return signs.may_mix or signs.draws
    # Whole batches are always right, but would leave the other devices idle.
    return signs.may_mix and _difference(assembly, mixing, Replicas(2)) is not None


def _mixing(assembly: Assembly, *, training: bool) -> Mixing | None:
    """Returns the checks, or None if all the code is Ropeway's, of which none mixes."""
    blueprint = assembly.blueprint
    parts = [
        x.model_dump() for x in (blueprint.model, blueprint.task, assembly.experiment.objective)
    ]
    if not (blueprint.has_foreign_model or any(map(is_users_target, targets_in(parts)))):
        return None
    network = assembly.network
    if network.precision != "fp32":
        assembly = assembly.with_train(precision="fp32")
    lesson = replace(assembly.lesson, label_smoothing=assembly.experiment.train.label_smoothing)
    example = assembly.data.train.take(np.zeros(1, int))
    return Mixing(assembly.network, assembly.task, lesson, example, training)


def _difference(assembly: Assembly, mixing: Mixing, division: Replicas) -> str | None:
    split, size = assembly.data.train, assembly.experiment.train.batch_size
    # The trial fills in zeros, and so spares an imported model the need for PyTorch.
    weights = (
        assembly.network.initial_weights(0) if assembly.blueprint.graph else assembly.weights()
    )
    for rows in _TRIED_EXAMPLES, size + size % 2:
        batch = split.take(np.random.RandomState(0).randint(len(split), size=rows))
        try:
            return mixing.difference(weights, batch, division)
        except (TypeError, ValueError, IndexError, UserError):  # it may need the real size
            continue
    return "shapes"
