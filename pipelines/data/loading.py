"""From a dataset's config to its splits."""

from collections.abc import Mapping

from ropeway.conf.build import build, parameters
from ropeway.conf.schema import DatasetConfig
from ropeway.errors import UserError
from ropeway.pipelines.cache import Cache
from ropeway.pipelines.data.readers.checks import check_source
from ropeway.pipelines.data.schema import Schema
from ropeway.pipelines.data.source import Source
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.data.splitting import Fold, split_source
from ropeway.pipelines.data.tables.fitting import encode_dataset
from ropeway.pipelines.terminal import warn
from ropeway.ranges import LabelKind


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
    offered: dict[str, object] = {"split_seed": config.split_seed, "image_size": config.image_size}
    offered |= config.model_dump(include={"normalize", "input_kind"}, exclude_none=True)
    offered |= {"label_kind": label_kind, "infer_splits": config.infer_splits}
    table = trained_with.table if trained_with else None
    offered |= {
        f"trained_{name}": trained_with and getattr(trained_with, name)
        for name in ("table", "levels", "tokenizer")
    }
    named = {name: x for name, x in offered.items() if name in parameters(config, "dataset")}

    def read() -> Source:
        source = build(config, "dataset", **offered)
        if not isinstance(source, Source):
            raise UserError(
                f"{config.target} returned {type(source).__name__}. It must return a Source."
            )
        return check_source(source, label_kind)

    key = repr((config.target, config.options, named, label_kind))
    source = (cache or Cache()).get("data", key, read)
    if not keep_going:
        report_unreadable(source.unreadable, skip=config.skip_unreadable)
    data = split_source(
        source,
        val_fraction=config.val_fraction,
        test_fraction=config.test_fraction,
        seed=config.split_seed,
        limit=config.limit,
        fold=None if config.folds is None else Fold(config.fold or 0, config.folds),
        as_floats=normalizes(config) and (config.input_kind or source.input_kind) != "tokens",
        infers=config.infer_splits,
    )
    is_standardised = normalizes(config) and config.input_kind in (None, "features")
    is_bounded = is_standardised and (config.mean is None or trained_with is not None)
    return encode_dataset(data, table, is_bounded=is_bounded) if source.table else data


def normalizes(config: DatasetConfig) -> bool:
    """Returns whether Ropeway standardises the inputs.

    If the reader takes a `normalize` parameter, the setting is the reader's, and this is true.
    """
    return config.normalize is not False or "normalize" in parameters(config, "dataset")


def report_unreadable(files: Mapping[str, str], *, skip: bool) -> None:
    """Refuses files that cannot be read, or with `skip` warns of them."""
    if files and not skip:
        lines = [f"  {file}: {why}" for file, why in files.items()]
        fix = "Replace them, or add dataset.skip_unreadable=true."
        raise UserError("\n".join(["These files cannot be read:", *lines, fix]))
    if files:
        warn(f"Files left out as unreadable: {len(files):,}, the first being {next(iter(files))}.")
