"""What a dataset's `_target_` returned, as a `Source`: also bare items, or a Lightning module."""

from collections.abc import Collection
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from ropeway.errors import UserError
from ropeway.pipelines.data import seeding
from ropeway.pipelines.data.fields.values import Indexable
from ropeway.pipelines.data.readers.sources.items import Items, has_items
from ropeway.pipelines.data.source import Examples, Source

_PLAIN = {"collate_fn": ("default_collate",), "sampler": ("RandomSampler", "SequentialSampler")}


def as_source(given: Any, origin: str, threads: int, fingerprint: str | None) -> Source:
    """Returns what a dataset's `_target_` gave as a source whose splits are all `Examples`.

    `fingerprint` stands for each dataset of items that has none of its own.
    """
    if is_bare := has_items(given):
        given = Source(given, origin=origin)
    elif is_bare := _is_data_module(given):
        given = _of_data_module(given, origin)
    if not isinstance(given, Source):
        raise UserError(
            f"{origin} returned {type(given).__name__}. It must return a Source, or a dataset with "
            "__len__ and __getitem__."
        )
    given, splits, is_lazy = _with_statements(given), {}, False
    for name, part in given.parts.items():
        where = f"The {name} data of {given.origin}"
        if not (isinstance(part, Examples) or has_items(part)):
            raise UserError(f"{where} is a {type(part).__name__}. Give ropeway.Examples.")
        examples = part if isinstance(part, Examples) else Examples(part)
        if has_items(examples.inputs):
            stated = examples.fingerprint or getattr(examples.inputs, "fingerprint", None)
            stated = " ".join(str(x) for x in (stated, fingerprint) if x) or fingerprint
            items = Items(examples.inputs, threads, where, has_labels=examples is not part)
            examples = items.into(replace(examples, fingerprint=stated), not given.vocabulary)
            is_lazy = True
        splits[name] = examples
    if fingerprint and not is_lazy:
        raise UserError(
            "dataset.fingerprint applies only to a dataset with __len__ and __getitem__. Unset it."
        )
    source = given.with_parts(splits)
    if is_bare:
        inputs = source.train.inputs
        if isinstance(inputs, dict):
            source = replace(source, max_value={name: _white_of(x) for name, x in inputs.items()})
        else:
            source = replace(source, max_value=_white_of(inputs))
    if not is_lazy:
        return source
    return replace(source, notes=(*source.notes, _how_it_is_read(source, threads)))


def _how_it_is_read(source: Source, threads: int) -> str:
    if source.train.is_random:
        note = "The dataset's random transforms follow the seed and the step, on one thread."
        return note if source.val else f"{note} Each example that is scored gets one fixed draw."
    readers = "1 thread" if threads == 1 else f"{threads} threads"
    return f"Examples are read on demand, by {readers}; dataset.reading_threads changes that."


def _with_statements(source: Source) -> Source:
    """Adds the classes and the vocabulary that datasets of items have as attributes."""
    lists = {
        name: tuple(map(str, stated))
        for name, part in source.parts.items()
        for key in ("classes", "class_names")
        if has_items(part) and isinstance(stated := getattr(part, key, None), Collection)
    }
    for name in (x for x in lists if lists[x] != lists.get("train", lists[x])):
        raise UserError(
            f"The {name} data of {source.origin} has other classes than the training data, or has "
            "them in another order. Give both one list, so that their labels mean the same."
        )
    size = getattr(source.train, "vocabulary", None)
    return replace(
        source,
        class_names=source.class_names or lists.get("train", ()),
        vocabulary=source.vocabulary or (int(size) if isinstance(size, Integral) else None),
    )


def _white_of(values: Indexable) -> int:
    return 255 if values.dtype == np.uint8 and len(values.shape) > 2 else 1


def _is_data_module(given: object) -> bool:
    """Returns whether an object has the methods of Lightning's data module."""
    return all(hasattr(given, x) for x in ("prepare_data", "setup", "train_dataloader"))


def _of_data_module(module: Any, origin: str) -> Source:
    """Sets a data module up, and takes the dataset of each loader that it defines."""
    parts = {}
    with seeding.seeded(0):  # as `setup` may split at random
        module.prepare_data()
        for stage, splits in ("fit", ("train", "val")), ("test", ("test",)):
            if defined := [x for x in splits if _defines(module, f"{x}_dataloader")]:
                module.setup(stage)
                for split in defined:
                    loader = getattr(module, f"{split}_dataloader")()
                    parts[split] = _dataset_of(loader, f"The {split} loader of {origin}")
    if "train" not in parts:
        raise UserError(f"{origin} has no train_dataloader. Add it.")
    return Source(**parts, origin=origin)


def _defines(module: object, method: str) -> bool:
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
