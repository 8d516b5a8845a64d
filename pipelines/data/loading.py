"""From a dataset's config to its splits: read, check, split, fit and encode."""

from collections.abc import Mapping

from ropeway.arguments import taken
from ropeway.conf.build import build, locate
from ropeway.conf.schema import DatasetConfig
from ropeway.errors import UserError
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.data.fitting import encoded, fit_schema, normalizes
from ropeway.pipelines.data.joining import joined
from ropeway.pipelines.data.readers.sources.checks import check_source
from ropeway.pipelines.data.readers.sources.given import as_source
from ropeway.pipelines.data.refusing import refusing
from ropeway.pipelines.data.seeding import torch_seeded
from ropeway.pipelines.data.source import Source
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.data.splitting import Fold, split_source
from ropeway.pipelines.reports.terminal import warn
from ropeway.pipelines.system.cache import Cache
from ropeway.ranges import LabelKind


@refusing()
def load_dataset(
    config: DatasetConfig,
    *,
    keep_going: bool = False,
    label_kind: LabelKind = "auto",
    cache: Cache | None = None,
    trained_with: Schema | None = None,
) -> Dataset:
    """Reads the data, checks it, and cuts it into splits.

    Args:
        config: The `dataset` settings, as a stage gets them.
        keep_going: Whether to list unreadable files in `source.unreadable`, and say nothing.
        label_kind: How to treat labels that are numbers, as in `Task.label_kind`.
        cache: The `cache` that a stage gets, so that a worker reads the files only once.
        trained_with: What a stage gets under this name, to read text as a pretrained model does.

    Example:
        >>> ropeway.load_dataset(experiment.dataset).example_shape
        (8, 8, 1)
    """
    data = read_dataset(config, label_kind, cache or Cache(), trained_with, keep_going=keep_going)
    return encoded(data, fit_schema(data, config, trained_with))


def read_dataset(
    config: DatasetConfig,
    label_kind: LabelKind,
    cache: Cache,
    trained_with: Schema | None,
    *,
    keep_going: bool = False,
) -> Dataset:
    """Returns the data's splits, as the values that its reader found."""
    offered: dict[str, object] = {"label_kind": label_kind, "trained_with": trained_with}
    offered |= config.model_dump(include={"split_seed", "image_size", "infer_splits"})
    offered |= config.model_dump(include={"normalize", "input_kind"}, exclude_none=True)
    named = taken(locate(config, "dataset"), offered)
    laziness = config.reading_threads, config.fingerprint

    def read() -> Source:
        with torch_seeded(0):  # or `random_split` would give each process other splits
            given = build(config, "dataset", **offered)
        source = check_source(as_source(given, config.target, *laziness), label_kind)
        return joined(source) if config.join_splits else source

    key = repr((config.target, config.options, named, label_kind, laziness, config.join_splits))
    source = cache.get("data", key, read)
    if not keep_going:
        report_unreadable(source.unreadable, skip=config.skip_unreadable)
    stated = source.schema.inputs[0].arrays.get("inputs")
    kind = config.input_kind or (stated and stated.kind)
    return split_source(
        source,
        val_fraction=config.val_fraction,
        test_fraction=config.test_fraction,
        seed=config.split_seed,
        limit=config.limit,
        fold=None if config.folds is None else Fold(config.fold or 0, config.folds),
        as_floats=normalizes(config) and kind != "tokens",
        infers=config.infer_splits,
    )


def report_unreadable(files: Mapping[str, str], *, skip: bool) -> None:
    """Refuses files that cannot be read, or with `skip` warns of them."""
    if files and not skip:
        lines = [f"  {file}: {why}" for file, why in files.items()]
        fix = "Replace them, or add dataset.skip_unreadable=true."
        raise UserError("\n".join(["These files cannot be read:", *lines, fix]))
    if files:
        warn(f"Files left out as unreadable: {len(files):,}, the first being {next(iter(files))}.")
