"""Datasets with `__len__` and `__getitem__`, which are read on demand."""

import random
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ropeway import Examples, Source
from ropeway.errors import UserError
from ropeway.pipelines.assembly.batching import make_batches
from ropeway.pipelines.data.loading import load_dataset
from ropeway.pipelines.data.readers.sources.given import as_source
from ropeway.pipelines.scheduling.runner import dry_run
from tests.support.driving import assembly_of, job, ropeway, runs, train

READS, THREADS = Counter(), set()
OWN_GENERATOR = random.Random(0)  # which no seed of a run reaches


@pytest.fixture(autouse=True)
def _nothing_read():
    READS.clear()
    THREADS.clear()


class Points:
    """Pairs of a point and its side, each of which follows from its index."""

    def __init__(self, count=300, form="pair"):
        self.count, self.form = count, form

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        READS[index] += 1
        THREADS.add(threading.get_ident())
        x = np.float32([np.sin(index), np.cos(3.0 * index), index % 7])
        y = int(x[0] > 0)
        return {
            "pair": (x, y),
            "input": x,
            "words": (x.tolist(), ["left", "rightmost"][y]),
            "amounts": (x, float(x[0])),
            "dict": {"a": x[:2], "b": x[2:], "label": y},
            "list": [x, y],
            "planes": (np.ones((3, 5, 6), np.uint8) * np.uint8([[[1]], [[2]], [[index % 9]]]), y),
            "three": (x, y, y),
            "ragged": (x[: 2 if index == 151 else 3], y),
            "late float": (x, 0.5 if index == 151 else y),
            "late class": (x, 2 if index == 15_001 else y),
            "random": (x + OWN_GENERATOR.random(), y),
        }[self.form]


class Tokens:
    def __init__(self, vocabulary=None):
        self.vocabulary = vocabulary

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        READS[index] += 1
        tokens = (index + np.arange(9)) % 11
        return tokens[:-1], tokens[1:]


class SharedFile(Points):
    """It is not thread-safe, as one file position serves all calls."""

    def __getitem__(self, index):
        self.position = index
        time.sleep(0.001)
        return super().__getitem__(self.position)


def as_arrays(count=300):
    x, y = zip(*map(Points().__getitem__, range(count)), strict=True)
    return Source(Examples(np.stack(x), np.array(y)))


def with_labels_apart(count=300):
    labels = np.sin(np.arange(count)) > 0
    return Source(Examples(Points(count, "input"), labels.astype(int)))


def with_classes(*lists):
    train, test = Points(), Points(50)
    train.classes, test.class_names = lists
    return Source(train, test=test)


class Palettes(Points):
    def __getitem__(self, index):
        picture = Image.new("P", (6, 5), index % 2)
        picture.putpalette([9, 8, 7, 200, 100, 0])
        return {"image": picture, "label": index % 2}


def using(name, **settings):
    added = " ".join(f"'+dataset.{key}={value}'" for key, value in settings.items())
    return f"dataset._target_={__name__}.{name} {added} model=mlp"


def read(overrides):
    return load_dataset(job(overrides).config.dataset)


@pytest.mark.parametrize("name", ["Points", "with_labels_apart"])
@pytest.mark.parametrize("threads", [1, 3])
def test_it_trains_as_the_same_arrays_do(name, threads):
    lazy = train(f"{using(name)} dataset.reading_threads={threads} train.epochs=1")
    assert threading.get_ident() not in THREADS and (len(THREADS) > 1) == (threads > 1)
    whole = train(f"{using('as_arrays')} train.epochs=1")
    for tag in "weights.sha256", "data.sha256", "data.part.splits":
        assert lazy.tags[tag] == whole.tags[tag]


def test_without_a_fingerprint_it_is_hashed_in_one_pass_and_not_kept():
    data = read(using("Points", count=30_000, form="dict"))
    assert data.part_hashes and len(READS) == 30_000 and READS.total() < 30_000 + 2 * 10_500
    assert data.source.nbytes == 8 * 30_000
    READS.clear()
    batch = data.train.take(np.arange(5))
    assert dict(READS) == dict.fromkeys(data.train.rows[:5], 1)
    assert batch["labels"].tolist() == (batch["inputs"]["a"][:, 0] > 0).tolist()


def test_items_may_be_as_pytorch_users_write_them():
    assert read(using("Points", form="list")).source.sha256 == read(using("Points")).source.sha256
    source = read(using("Points", form="planes")).source
    assert source.train.inputs[np.array([7])][0, 4, 5].tolist() == [1, 2, 7]
    assert source.schema.preprocessing.max_value == 255
    assert read(using("Palettes")).source.train.inputs[np.array([1])][0, 0, 0].tolist() == [
        200,
        100,
        0,
    ]
    assert read(using("with_classes", _args_="[[l,r],[l,r]]")).source.class_names == ("l", "r")


def test_a_dry_run_reads_only_a_sample(capsys):
    dry_run(job(f"{using('Points', count=10**6)} pipeline.dry_run=true"))
    assert "720,000 train, 80,000 val, 200,000 test; 3 values; 2 classes" in capsys.readouterr().out
    assert READS.total() < 2500


@pytest.mark.parametrize(
    ("data", "metric"),
    [
        (using("Points", count=10**6), "accuracy"),
        (using("Points", count=10**6, form="words"), "accuracy"),
        (using("Points", count=10**6, form="amounts"), "r2"),
        (using("with_labels_apart", count=10**6), "accuracy"),
    ],
    ids=["indices", "words", "amounts", "labels apart"],
)
def test_with_a_fingerprint_a_whole_run_reads_little_more_than_it_uses(data, metric):
    small = "dataset.val_fraction=0.0002 dataset.test_fraction=0.0002 optimizer=adam"
    run = train(f"{data} dataset.fingerprint=v1 {small} optimizer.lr=0.01 train.steps=100")
    assert run.metrics[f"test/{metric}"] > 0.9
    assert len(READS) < 100 * 32 + 3000


def test_a_corpus_of_tokens_states_its_vocabulary():
    gpt = "model=gpt model.width=8 model.layers=1 model.heads=2 dataset.fingerprint=v1"
    corpus = f"dataset._target_={__name__}.Tokens {gpt}"
    assembly = assembly_of(f"{corpus} +dataset.vocabulary=11")
    assert (assembly.task_name, assembly.blueprint.output_size) == ("language_model", 11)
    assert make_batches(assembly).first()[1]["inputs"].dtype == np.int32 and len(READS) < 2000
    with pytest.raises(UserError, match="State its vocabulary"):
        _ = assembly_of(f"{corpus} task=language_model").task
    with pytest.raises(UserError, match="has the label 10, outside the tokens 0 to 9"):
        make_batches(assembly_of(f"{corpus} +dataset.vocabulary=10")).first()


def test_a_class_that_the_sample_lacks_is_refused_when_it_comes():
    data = read(f"{using('Points', count=20_000, form='late class')} dataset.fingerprint=v1")
    with pytest.raises(UserError, match="label 2, which none of the sampled examples has"):
        data.source.train.labels[np.array([15_000, 15_001])]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (using("Points", form="three"), "items of 3 parts"),
        (using("Points", form="ragged"), "in item 151, 2 as its input, and 3 in item 0"),
        (using("Points", form="late float"), "in item 151, float64 as its label, and int64"),
        (using("Points", form="random"), "gives another example .* augment.own"),
        (using("with_classes", _args_="[[l,r],[r,l]]"), "has other classes"),
        (using("Points", count=0), "is empty"),
        (f"{using('SharedFile')} dataset.reading_threads=4", "if it is not thread-safe"),
        (f"{using('as_arrays')} dataset.fingerprint=1", "applies only to a dataset with __len__"),
        (f"{using('Points')} dataset.fingerprint=1 train.sampling=balanced", "needs every label"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        _ = assembly_of(overrides).task


class Jittered(Points):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + random.random(), y


def test_a_transform_that_draws_from_a_global_generator_repeats_its_draw():
    source = as_source(Jittered(), "jittered", threads=3, fingerprint=None)
    first, again = (source.train.inputs[np.arange(5)] for _ in range(2))
    assert source.train.is_random and "on one thread. Each example" in source.notes[0]
    np.testing.assert_array_equal(first, again)


class SequentialSampler:
    """It has the name of PyTorch's plain sampler."""


def default_collate(items):
    """It has the name of PyTorch's plain way to make a batch."""


class DataModule:
    """The methods of Lightning's data module, and the attributes of PyTorch's loaders."""

    def __init__(self, collate_fn=default_collate):
        self.collate_fn, self.stages = collate_fn, []

    def prepare_data(self):
        pass

    def setup(self, stage):
        self.stages.append(stage)

    def loader(self, count):
        batches = SimpleNamespace(sampler=SequentialSampler())
        dataset = Points(count, "planes")
        return SimpleNamespace(dataset=dataset, collate_fn=self.collate_fn, batch_sampler=batches)

    def train_dataloader(self):
        return self.loader(30)

    def test_dataloader(self):
        return self.loader(7)


def test_a_data_module_gives_the_dataset_of_each_plain_loader():
    source = as_source(module := DataModule(), "module", threads=1, fingerprint=None)
    assert {name: len(x) for name, x in source.parts.items()} == {"train": 30, "test": 7}
    assert (module.stages, source.max_value) == (["fit", "test"], 255)
    with pytest.raises(UserError, match="The train loader of module has a collate_fn of its own"):
        as_source(DataModule(collate_fn=list), "module", threads=1, fingerprint=None)


CORPUS = """
import numpy as np

class Corpus:
    classes = "even", "odd"

    def __init__(self):
        self.fingerprint = open("version.txt").read()

    def __len__(self):
        return 200_000

    def __getitem__(self, index):  # 400 KB each, and so 80 GB in all
        return np.full(10**5, index % 2 + np.sin(index), np.float32), index % 2
"""


@pytest.mark.slow
def test_a_corpus_larger_than_memory_resumes_exactly_unless_its_fingerprint_changes(mlflow):
    Path("corpus.py").write_text(CORPUS)
    Path("version.txt").write_text("1")
    command = (
        "dataset._target_=corpus.Corpus model=mlp model.hidden=[2] train.batch_size=4 "
        "dataset.val_fraction=0 dataset.test_fraction=0.0001 optimizer.lr=1e-5"
    )
    ropeway(f"{command} train.steps=8")
    ropeway(f"{command} train.steps=4 tracking.run_name=half")
    ropeway("resume half train.steps=8 dataset.reading_threads=2")
    whole, resumed = runs(mlflow)
    assert whole.data.tags["weights.sha256"] == resumed.data.tags["weights.sha256"]
    ropeway("pipeline=evaluate from_run=half")
    Path("version.txt").write_text("2")
    assert "The data changed" in ropeway("resume half train.steps=12", code=2).stderr
    assert "has no record" in ropeway("pipeline=evaluate from_run=half", code=2).stderr
