"""Makes an experiment's training batches, and decides whether its texts are packed or trimmed."""

from functools import partial

from flax import nnx

from ropeway.conf.schema import TrainConfig
from ropeway.devices.target import Target
from ropeway.errors import UserError
from ropeway.models.protocols import says
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.data.augmentation import Augmentation
from ropeway.pipelines.data.packing import Packing
from ropeway.pipelines.data.splits import HostRows, Split
from ropeway.pipelines.data.trimming import Trimming
from ropeway.pipelines.tasks.auto import BUILT_IN
from ropeway.pipelines.tasks.language_model import can_pack
from ropeway.pipelines.trained.blueprint import Blueprint
from ropeway.pipelines.training.batches import Batches
from ropeway.pipelines.training.network import Network

_WELL_FILLED = 0.9  # of a window's positions, above which packing would gain little


def make_batches(assembly: Assembly, target: Target | None = None) -> Batches:
    """Returns the training batches. With a target, they read only this host's rows."""
    experiment, data = assembly.experiment, assembly.data
    train, debug = experiment.train, experiment.debug
    split = data.val if debug.overfit else data.train
    own, replicas = (target.info.own_replicas, target.info.replicas) if target else (range(1), 1)
    _check_batch_size(train, replicas, len(split))
    fit = partial(Packing.fitted_to, split, train.batch_size, replicas * train.accumulate)
    packing = assembly.cached("networks", ("packing", replicas), fit) if packs(assembly) else None
    trimming = make_trimming(assembly)
    return Batches(
        split,
        train.batch_size,
        total_steps=assembly.total_steps,
        seed=experiment.seed,
        microbatches=train.accumulate,
        lr=experiment.optimizer.lr,
        weight_decay=experiment.optimizer.weight_decay,
        label_smoothing=train.label_smoothing,
        augment=Augmentation() if debug.overfit else assembly.augmentation,
        strata=split.classes if train.sampling == "balanced" and not debug.overfit else None,
        host_rows=HostRows(own, replicas, train.accumulate),
        shaping=packing or trimming,
        buckets=trimming.buckets(split) if trimming else b"",
    )


def make_trimming(assembly: Assembly) -> Trimming | None:
    """Returns how an experiment's texts lose their padding, or None if they keep it."""
    are_indifferent = all(
        says(x.network.structure, "ignores_padding") for x in assembly.teachers.values()
    )
    if assembly.experiment.augment.own or not are_indifferent:  # the first may lengthen a text
        return None
    return trimming_for(assembly.data.train, assembly.blueprint, assembly.network)


def trimming_for(split: Split, blueprint: Blueprint, network: Network) -> Trimming | None:
    """Returns a trimming for a split, if padding makes no difference to the model and the task."""
    text, is_built_in = blueprint.schema.text, blueprint.task.target in BUILT_IN.values()
    is_safe = (
        is_built_in
        and says(network.structure, "ignores_padding")
        and split.examples.lengths is not None
    )
    return Trimming.fitted_to(split, text.name) if text and is_safe else None


def packs(assembly: Assembly) -> bool:
    """Returns whether the experiment's texts are packed, for training and for evaluation."""
    wish, examples = assembly.experiment.dataset.pack, assembly.data.source.train
    if wish is False or (wish is None and examples.lengths is None):
        return False
    if obstacle := _obstacle(assembly):
        if wish:
            raise UserError(f"dataset.pack=true needs {obstacle}. Unset it.")
        return False
    assert examples.lengths is not None
    length, *pair = examples.inputs.shape[1:]
    return bool(wish or pair or examples.lengths.mean() < _WELL_FILLED * length)


def _obstacle(assembly: Assembly) -> str:
    """Returns what is missing for packing to give the result of padding, or an empty text."""
    networks = [assembly.network, *(x.network for x in assembly.teachers.values())]
    layers, source = assembly.network.kinds.values(), assembly.data.source
    are_met = {
        "dataset=text": source.schema.language and source.train.lengths is not None,
        "a built-in task": assembly.blueprint.task.target in BUILT_IN.values(),
        "a model whose call takes `packed` and `targets`": all(
            can_pack(x.structure) for x in networks
        ),
        "a model without dropout": not any(issubclass(x, nnx.Dropout) for x in layers),
        "batches without augmentation": not assembly.experiment.augment.own,
    }
    return next((need for need, is_met in are_met.items() if not is_met), "")


def _check_batch_size(train: TrainConfig, replicas: int, examples: int) -> None:
    """Refuses a batch size that the training split cannot fill, or that does not divide evenly.

    It must divide among the replicas times the microbatches.
    """
    size = train.batch_size
    if size % (pieces := replicas * train.accumulate):
        below = size - size % pieces
        nearest = " or ".join(str(n) for n in (below, below + pieces) if n)
        factors = {"parallel.devices": replicas, "train.accumulate": train.accumulate}
        among = [f"{key}={count}" for key, count in factors.items() if count > 1]
        raise UserError(
            f"train.batch_size={size} does not divide among {' times '.join(among)}. Use {nearest}."
        )
    if size > examples:
        raise UserError(
            f"train.batch_size={size} exceeds the {examples:,} training examples. "
            "Lower it, or train on more data."
        )
