"""The task that gives each pixel a class."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.fields import pictures
from ropeway.pipelines.data.fields.field import Label
from ropeway.pipelines.data.fields.mask import Mask
from ropeway.pipelines.data.fields.values import blocks
from ropeway.pipelines.data.splits import Batch, Dataset, Split
from ropeway.pipelines.tasks import metrics
from ropeway.pipelines.tasks.built_in import Entries, Inputs, Model, require_labels, require_output
from ropeway.pipelines.tasks.metrics import ClassWeights, Counts
from ropeway.pipelines.tasks.task import (
    Artifacts,
    Evaluation,
    Facts,
    Predictions,
    Task,
    Total,
    Weighted,
)
from ropeway.ranges import NonNegative

_MOST_CLASSES = 256
_PIXELS = (1, 2)  # the height and width axes of a batch


class Segmentation(Task):
    """Trains a softmax over the classes at each pixel. Pixels of no class are ignored."""

    directions = {"miou": "max", "dice": "max", "accuracy": "max"}  # noqa: RUF012
    label_kind = "numbers"
    facts_go_with_the_head = False
    fixed_facts = ("values",)
    outside_label = -(2**15)

    def __init__(
        self,
        values: Sequence[int],
        size: Sequence[int],
        class_names: Sequence[str] = (),
        dice: NonNegative = 0.0,
        class_weights: ClassWeights = None,
        class_sizes: Sequence[int] = (),
        label_field: Label | None = None,
    ) -> None:
        """Takes each class's pixel value in `values`, and a mask's (height, width) in `size`."""
        self.values, self.size = np.array(values, np.int32), tuple(size)
        self.names = class_names or [str(value) for value in values]
        self.dice, self.class_sizes = dice, class_sizes
        mask = label_field if isinstance(label_field, Mask) else Mask()
        self.mask = replace(mask, class_names=tuple(self.names))
        self.weights = metrics.weights_by_class(class_weights, [*class_sizes], len(values))

    @staticmethod
    def measure(data: Dataset) -> Facts:
        require_labels(data, "segmentation", (2,), "a mask of [height, width] for each example")
        source, values = data.source, _class_values(data)
        in_training = _pixel_counts(data.train, source.ignore_label)
        return {
            "values": values,
            "size": source.train.labels.shape[1:],
            "class_sizes": [in_training[value] for value in values],
        }

    @staticmethod
    def output_size(data: Dataset) -> int:
        return len(data.source.class_names or _class_values(data))

    def describe(self) -> str:
        shown = ", ".join(self.names[:12]) + ", …" * (len(self.names) > 12)
        return f"the classes are {shown}; cross-entropy" + " and Dice" * bool(self.dice)

    def losses(
        self, model: Model, batch: Batch, training: bool, label_smoothing: jax.Array
    ) -> Entries:
        logits = self._logits(model, batch["inputs"])  # [batch, height, width, classes]
        truth = (batch["labels"].astype(jnp.int32)[..., None] == self.values).astype(jnp.float32)
        counted = truth.sum(axis=-1)  # [batch, height, width], 0 where a pixel is ignored
        loss = optax.softmax_cross_entropy(logits, optax.smooth_labels(truth, label_smoothing))
        if training and self.weights is not None:
            loss *= (truth * self.weights).sum(axis=-1)
        if self.dice:
            # Dice is computed per image, so that it does not depend on how the batch is split.
            soft = jax.nn.softmax(logits) * counted[..., None]
            overlap = (2 * (soft * truth).sum(_PIXELS) + 1) / ((soft + truth).sum(_PIXELS) + 1)
            loss += self.dice * (1 - overlap.mean(axis=-1))[:, None, None]
        chosen = jax.nn.one_hot(logits.argmax(axis=-1), len(self.values)) * counted[..., None]
        hits = chosen * truth
        entries: Entries = {
            "loss": Weighted(loss, counted),
            "accuracy": Weighted(hits.sum(-1), counted),
        }
        if training:
            return entries
        counts = jnp.stack([x.sum(_PIXELS) for x in (truth, chosen, hits)], axis=1)
        return entries | {"counts": Total(counts)}

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        """Returns IoU and Dice over all pixels, averaged over the true or predicted classes."""
        counts = Counts(*evaluation.totals["counts"])
        return {"miou": counts.iou[counts.occurs].mean(), "dice": counts.f1[counts.occurs].mean()}

    def refined(
        self, evaluation: Evaluation, predictions: Callable[[], Iterable[Predictions]]
    ) -> Evaluation:
        """Counts the pixels again at the masks' own size, as `pipeline=predict` would give them."""
        if not (mask_of := (split := evaluation.split).examples.original):
            return evaluation
        counts = np.zeros((3, len(self.values)))
        logits = (x for chunk in predictions() for x in chunk["logits"])
        for mask, values in zip(map(mask_of, split.rows), logits, strict=True):
            is_counted = mask < len(self.values)
            true, chosen = mask[is_counted], self.mask.decode(values, mask.shape)[is_counted]
            for total, pixels in zip(counts, (true, chosen, true[true == chosen]), strict=True):
                total += np.bincount(pixels, minlength=len(total))
        means = evaluation.means | {"accuracy": counts[2].sum() / max(counts[0].sum(), 1)}
        return replace(evaluation, means=means, totals=evaluation.totals | {"counts": counts})

    def baseline(self, train: Split, split: Split) -> dict[str, float]:
        """Scores giving every pixel the training split's commonest class."""
        found = _pixel_counts(split, None)
        true = np.array([found[value] for value in self.values])
        if mask_of := split.examples.original:
            masks = (mask_of(row).ravel() for row in split.rows)
            true = np.sum([np.bincount(x, minlength=len(true))[: len(true)] for x in masks], axis=0)
        is_commonest = np.arange(len(true)) == np.argmax(self.class_sizes)
        counts = np.stack([true, is_commonest * true.sum(), is_commonest * true])
        accuracy = counts[2].sum() / max(true.sum(), 1)
        return {"accuracy": accuracy} | self.scores(Evaluation(split, {}, {"counts": counts}, {}))

    def report(
        self,
        run: Artifacts,
        name: str,
        evaluation: Evaluation,
        predict: Callable[[Split], Predictions],
    ) -> None:
        from ropeway.pipelines.tasks.reports import masks

        masks.tabulate(run, self.names, Counts(*evaluation.totals["counts"]))
        shown = masks.sample_of(evaluation.split)
        masks.draw_overlays(run, name, shown, self.values, self.names, predict(shown)["mask"])

    def audit(self, run: Artifacts, data: Dataset) -> dict[str, float]:
        from ropeway.pipelines.tasks.reports import balance, masks

        masks.draw_overlays(run, "train", masks.sample_of(data.train), self.values, self.names)
        found = {name: _pixel_counts(split, None) for name, split in data.splits.items()}
        sizes = {name: np.array([x[value] for value in self.values]) for name, x in found.items()}
        return balance.report(run, "class", self.names, sizes, "pixels")

    def predict(self, model: Model, inputs: Inputs) -> dict[str, jax.Array]:
        logits = self._logits(model, inputs)
        return {"logits": logits, "mask": logits.argmax(axis=-1)}

    def tabulate(
        self, predictions: Predictions, names: Sequence[str], folder: Path
    ) -> Mapping[str, object]:
        """Writes a PNG file for each example, at its size and in the training masks' values."""
        folder.mkdir(parents=True, exist_ok=True)
        files = []
        for indices, name in zip(self._masks(predictions, names), names, strict=True):
            stem = Path(name).stem
            stems = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            files.append(next(x for each in stems if not (x := folder / f"{each}.png").exists()))
            self.mask.picture(indices).save(files[-1])
        return {"mask": [file.name for file in files]}

    def decoded(self, predictions: Predictions, names: Sequence[str]) -> object:
        """Returns each pixel's class index, as one array, or a list if image sizes differ."""
        masks = list(self._masks(predictions, names))
        return np.stack(masks) if len({mask.shape for mask in masks}) == 1 else masks

    def _masks(self, predictions: Predictions, names: Sequence[str]) -> Iterable[np.ndarray]:
        """Yields each example's class indices, at its own size if it is named as a file."""
        for logits, name in zip(predictions["logits"], names, strict=True):
            header = pictures.describe(name)
            yield self.mask.decode(logits, header[:2] if header else None)

    def metric_arguments(
        self, split: Split, predictions: Predictions
    ) -> tuple[np.ndarray, np.ndarray]:
        return split.labels, np.asarray(jax.nn.softmax(predictions["logits"]))

    def disagreement(self, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float:
        return metrics.differing_choices(ours, theirs, tolerance)

    def _logits(self, model: Model, inputs: Inputs) -> jax.Array:
        """Returns the model's logits, resized to the masks: [batch, height, width, classes]."""
        output, count = model(inputs), len(self.values)
        sides = output.shape[1:3] if getattr(output, "ndim", 0) == 4 else self.size
        meaning = f"{shape_text((*self.size, count))} logits for each image, as model=unet does"
        logits = require_output(output, inputs, [(*sides, count)], meaning)
        return jax.image.resize(logits, (len(logits), *self.size, count), "bilinear")


def _pixel_counts(split: Split, ignored: int | None) -> Counter[float]:
    """Returns how many of the split's pixels have each value."""
    masks, counts = split.examples.labels, Counter[float]()
    for rows in blocks(masks, split.rows):
        values, sizes = np.unique(masks[rows], return_counts=True)
        counts.update(dict(zip(values.tolist(), sizes.tolist(), strict=True)))
        if len(counts) > 16 * _MOST_CLASSES:
            break  # far too many values to be classes, so the caller refuses them
    if ignored is not None:
        del counts[ignored]
    return counts


def _class_values(data: Dataset) -> list[int]:
    """Returns the indices of the source's classes, or else the values in its training masks."""
    source = data.source
    if source.train.fingerprint and not source.class_names:
        raise UserError(
            f"{source.origin} has a fingerprint, so its masks' values are not looked for. "
            "State its class_names."
        )
    found = {
        name: _pixel_counts(Split(examples, np.arange(len(examples))), source.ignore_label).keys()
        for name, examples in source.parts.items()
    }
    values = [*range(len(source.class_names))] or sorted(found["train"])
    are_classes = 2 <= len(values) <= _MOST_CLASSES and all(x == round(x) for x in values)
    if not (source.class_names or are_classes):
        raise UserError(
            f"The masks of {source.origin} hold {len(values):,} distinct values, from "
            f"{min(values, default=0):g} to {max(values, default=0):g}. task=segmentation "
            f"needs from 2 to {_MOST_CLASSES} whole numbers. Round or threshold them."
        )
    for name, split_values in found.items():
        if strays := sorted(split_values - {*values}):
            raise UserError(
                f"The {name} masks of {source.origin} hold the value {strays[0]:g}, which is no "
                "class that training knows. Correct it, or make it the ignore_label."
            )
    return [int(value) for value in values]
