"""A class for each pixel."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.source import Fit, blocks
from ropeway.pipelines.data.splits import Batch, Dataset, Split
from ropeway.pipelines.tasks import metrics
from ropeway.pipelines.tasks.metrics import ClassWeights, Counts
from ropeway.pipelines.tasks.task import (
    Artifacts,
    Evaluation,
    Facts,
    Predictions,
    Task,
    Total,
    Weighted,
    require_labels,
    require_output,
)
from ropeway.ranges import NonNegative

_MOST_CLASSES = 256
_PIXELS = (1, 2)  # the axes of a batch


class Segmentation(Task):
    """Softmax over the classes at each pixel. A pixel whose value is no class does not count."""

    directions = {"miou": "max", "dice": "max", "accuracy": "max"}  # noqa: RUF012
    label_kind = "numbers"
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
        palette: Sequence[Sequence[int]] = (),
        fit: Fit = "stretch",
    ) -> None:
        """`values` are what stands for each class in the labels, and `size` is a mask's."""
        self.values, self.size = np.array(values, np.int32), tuple(size)
        self.names = class_names or [str(value) for value in values]
        self.dice, self.palette, self.fit, self.class_sizes = dice, palette, fit, class_sizes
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
            "palette": source.palette,
            "fit": source.fit,
        }

    @staticmethod
    def output_size(data: Dataset) -> int:
        return len(data.source.class_names or _class_values(data))

    def describe(self) -> str:
        shown = ", ".join(self.names[:12]) + ", …" * (len(self.names) > 12)
        return f"the classes are {shown}; cross-entropy" + " and Dice" * bool(self.dice)

    def losses(
        self, model: Any, batch: Batch, training: bool, label_smoothing: jax.Array
    ) -> dict[str, Any]:
        logits = self._logits(model, batch["inputs"])  # [batch, height, width, classes]
        truth = (batch["labels"].astype(jnp.int32)[..., None] == self.values).astype(jnp.float32)
        counted = truth.sum(axis=-1)  # [batch, height, width], 0 where a pixel is ignored
        loss = optax.softmax_cross_entropy(logits, optax.smooth_labels(truth, label_smoothing))
        if training and self.weights is not None:
            loss *= (truth * self.weights).sum(axis=-1)
        if self.dice:
            # For each image alone, so that it does not matter how a batch is cut.
            belief = jax.nn.softmax(logits) * counted[..., None]
            overlap = (2 * (belief * truth).sum(_PIXELS) + 1) / ((belief + truth).sum(_PIXELS) + 1)
            loss += self.dice * (1 - overlap.mean(axis=-1))[:, None, None]
        chosen = jax.nn.one_hot(logits.argmax(axis=-1), len(self.values)) * counted[..., None]
        hits = chosen * truth
        entries = {"loss": Weighted(loss, counted), "accuracy": Weighted(hits.sum(-1), counted)}
        if training:
            return entries
        counts = jnp.stack([x.sum(_PIXELS) for x in (truth, chosen, hits)], axis=1)
        return entries | {"counts": Total(counts)}

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        """Over all the split's pixels, as means over the classes that occur or are predicted."""
        counts = Counts(*evaluation.totals["counts"])
        return {"miou": counts.iou[counts.occurs].mean(), "dice": counts.f1[counts.occurs].mean()}

    def baseline(self, train: Split, split: Split) -> dict[str, float]:
        """Of giving every pixel the training split's commonest class."""
        found = _pixel_counts(split, None)
        true = np.array([found[value] for value in self.values])
        is_given = np.arange(len(true)) == np.argmax(self.class_sizes)
        counts = np.stack([true, is_given * true.sum(), is_given * true])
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
        shown = masks.some_of(evaluation.split)
        masks.draw_overlays(run, name, shown, self.values, self.names, predict(shown)["mask"])

    def audit(self, run: Artifacts, data: Dataset) -> dict[str, float]:
        from ropeway.pipelines.tasks.reports import balance, masks

        masks.draw_overlays(run, "train", masks.some_of(data.train), self.values, self.names)
        found = {name: _pixel_counts(split, None) for name, split in data.splits.items()}
        sizes = {name: np.array([x[value] for value in self.values]) for name, x in found.items()}
        return balance.report(run, "class", self.names, sizes, "pixels")

    def predict(self, model: Any, inputs: Any) -> dict[str, jax.Array]:
        logits = self._logits(model, inputs)
        return {"logits": logits, "mask": logits.argmax(axis=-1)}

    def tabulate(
        self, predictions: Predictions, names: Sequence[str], folder: Path
    ) -> dict[str, Any]:
        from ropeway.pipelines.tasks.mask_files import MaskWriter

        writer = MaskWriter(folder, self.names, self.palette, self.fit)
        return {"mask": list(map(writer.write, predictions["logits"], names))}

    def decoded(self, predictions: Predictions, names: Sequence[str]) -> Any:
        """Each pixel's class index: as one array, or as a list if the images differ in size."""
        from ropeway.pipelines.tasks.mask_files import class_indices

        pairs = zip(predictions["logits"], names, strict=True)
        masks = [class_indices(logits, name, self.fit) for logits, name in pairs]
        return np.stack(masks) if len({mask.shape for mask in masks}) == 1 else masks

    def metric_arguments(self, split: Split, predictions: Predictions) -> tuple[Any, Any]:
        return split.labels, np.asarray(jax.nn.softmax(predictions["logits"]))

    def disagreement(self, ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> float:
        return metrics.differing_choices(ours, theirs, tolerance)

    def _logits(self, model: Any, inputs: Any) -> jax.Array:
        """[batch, height, width, classes] at the masks' size, which the model's need not have."""
        output, count = model(inputs), len(self.values)
        rows = len(jax.tree.leaves(inputs)[0])
        sides = output.shape[1:3] if getattr(output, "ndim", 0) == 4 else self.size
        meaning = f"{shape_text((*self.size, count))} logits for each image, as model=unet does"
        logits = require_output(output, [(rows, *sides, count)], meaning)
        return jax.image.resize(logits, (rows, *self.size, count), "bilinear")


def _pixel_counts(split: Split, ignored: int | None) -> Counter[Any]:
    """How many pixels have each value."""
    masks, counts = split.examples.labels, Counter[Any]()
    for rows in blocks(masks, split.rows):
        values, sizes = np.unique(masks[rows], return_counts=True)
        counts.update(dict(zip(values.tolist(), sizes.tolist(), strict=True)))
        if len(counts) > 16 * _MOST_CLASSES:
            break  # these are no classes, and are about to be refused
    del counts[ignored]
    return counts


def _class_values(data: Dataset) -> list[int]:
    """The indices of the source's classes, or else the values that its training masks hold."""
    source = data.source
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
    for name, own in found.items():
        if strays := sorted(own - {*values}):
            raise UserError(
                f"The {name} masks of {source.origin} hold the value {strays[0]:g}, which is no "
                "class that training knows. Correct it, or make it the ignore_label."
            )
    return [int(value) for value in values]
