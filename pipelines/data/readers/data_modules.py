"""A Lightning data module as a `Source` of the datasets behind its loaders."""

from typing import Any

from ropeway.errors import UserError
from ropeway.pipelines.data.seeding import seeded
from ropeway.pipelines.data.source import Source

_PLAIN = {"collate_fn": ("default_collate",), "sampler": ("RandomSampler", "SequentialSampler")}


def is_data_module(given: object) -> bool:
    """Returns whether an object has the methods of Lightning's data module."""
    return all(hasattr(given, x) for x in ("prepare_data", "setup", "train_dataloader"))


def source_of(module: Any, origin: str) -> Source:
    """Sets a data module up, and takes the dataset of each loader that it defines."""
    parts: dict[str, Any] = {}
    with seeded(0):  # as `setup` may split at random
        module.prepare_data()
        for stage, splits in ("fit", ("train", "val")), ("test", ("test",)):
            if defined := [x for x in splits if _defines(module, f"{x}_dataloader")]:
                module.setup(stage)
                loaders = {x: getattr(module, f"{x}_dataloader")() for x in defined}
                parts |= {
                    x: _dataset_of(y, f"The {x} loader of {origin}") for x, y in loaders.items()
                }
    if "train" not in parts:
        raise UserError(f"{origin} has no train_dataloader. Add it.")
    return Source(**parts, origin=origin)


def _defines(module: Any, method: str) -> bool:
    """Lightning's base class has each method, to raise an error."""
    home = getattr(getattr(module, method, None), "__module__", None)
    return bool(home and not home.endswith(".core.hooks"))


def _dataset_of(loader: Any, where: str) -> Any:
    if not hasattr(loader, "dataset"):
        raise UserError(f"{where} is a {type(loader).__name__}. Return one DataLoader.")
    found = {
        "collate_fn": getattr(loader.collate_fn, "__name__", ""),
        "sampler": type(getattr(loader.batch_sampler, "sampler", None)).__name__,
    }
    for name in (x for x in found if found[x] not in _PLAIN[x]):
        raise UserError(
            f"{where} has a {name} of its own, and Ropeway makes the batches itself. Move its work "
            "into the dataset, or use a Subset or train.sampling=balanced."
        )
    return loader.dataset
