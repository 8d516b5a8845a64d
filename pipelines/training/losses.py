"""A task's losses on one piece of a batch, checked and grouped by how they are reduced."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ropeway import arguments
from ropeway.devices.target import Tree
from ropeway.errors import UserError, shape_text
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.tasks.task import PerExample, Task, Total, Weighted
from ropeway.pipelines.training.gathering import gather, is_divided
from ropeway.pipelines.training.network import Forward, Network
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.state import Arrays, Weights
from ropeway.pipelines.training.teachers import Lesson, Taught

_RESERVED = ("lr", "grad_norm", "examples")  # logged beside a task's entries


class Term(NamedTuple):
    """Values [rows, ...] to average, with weights of the same shape.

    Without weights, the values are [rows], and all count equally.
    """

    values: jax.Array
    weights: jax.Array | None = None


class Ratio(NamedTuple):
    """A weighted mean before its division, so that the pieces of a batch can be added up."""

    total: Tree
    weight: Tree = None  # the divisor, or None if every piece of the batch weighs the same


class Losses(NamedTuple):
    """The entries of `Task.losses` and the model's own losses, by name."""

    means: dict[str, list[Term]]  # each entry is the sum of its terms' means
    totals: Arrays  # [rows, ...], to be summed over a split
    per_example: Arrays  # [rows, ...], to be kept for each example


def compute_losses(
    network: Network,
    task: Task,
    weights: Weights,
    batch: Batch,
    *,
    training: bool = False,
    randomness: Randomness | None = None,
    lesson: Lesson | None = None,
    frozen: Collection[str] = (),
) -> Forward:
    """Runs `task.losses` on a piece [rows, ...]. The `result` of the pass is `Losses`."""
    rows, random_source = len(jax.tree.leaves(batch)[0]), randomness or Randomness()
    lesson, replicas = lesson or Lesson(), random_source.replicas
    needs_keys = arguments.asks_for(task.losses, "keys")
    sizes, minimised = (rows, rows * replicas.count), [*task.turns] or ["loss"]

    def losses(model: nnx.Module, inputs: Tree) -> Losses:
        offered = {
            "model": model,
            "batch": {k: x for k, x in batch.items() if k != "weights"} | {"inputs": inputs},
            "keys": random_source.example_keys(rows) if needs_keys else None,
            "training": training,
            "label_smoothing": lesson.label_smoothing,
            "step": jnp.asarray(lesson.step),
            "total_steps": jnp.asarray(lesson.total_steps),
            "teachers": Taught(lesson, network, weights, batch["inputs"], inputs),
        }
        with jax.named_scope("loss"), is_divided(replicas.count > 1):
            entries = arguments.call(task.losses, **offered)
            checked = _check_entries(entries, sizes, minimised, f"{type(task).__name__}.losses")
            if "weights" not in batch:
                return checked
            return _with_row_weights(checked, batch["weights"], minimised if training else [])

    forward = network.call(
        losses,
        weights,
        batch["inputs"],
        training=training,
        randomness=random_source,
        frozen=frozen,
        known=batch.get("known"),
    )
    result = _with_sown_losses(forward.result, forward.sown, rows, minimised)
    total = [term for name in minimised for term in result.means[name]]
    return forward._replace(result=result._replace(means={"loss": total} | result.means))


def is_sown_loss(name: str) -> bool:
    """Returns whether a value that a model sows under this name is added to the loss."""
    return name.endswith(("_loss", "_losses")) or name in ("loss", "losses")


def ratio_of(term: Term, reduce: Callable[[jax.Array], jax.Array] = jnp.mean) -> Ratio:
    """Reduces a term to a scalar total and a scalar weight.

    By default both are means rather than sums, which keeps fp16 gradients in range.
    """
    if term.weights is None:
        return Ratio(reduce(term.values))
    # A value of weight zero must not affect the result, even if it is NaN.
    values = jnp.where(term.weights == 0, 0, term.values)
    return Ratio(reduce(values * term.weights), reduce(term.weights))


def reduce_terms(terms: list[Ratio], groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Computes an entry's value on the host, for each of several groups of pieces.

    The ratios hold NumPy arrays with a number for each piece. A group, such as the pieces of one
    step, is consecutive in them. Returns the values [groups], and whether each group had any weight
    [groups].
    """
    values, has_weight = np.zeros(groups), np.zeros(groups, bool)
    for term in terms:
        pair = term.total, np.ones_like(term.total) if term.weight is None else term.weight
        total, weight = (np.reshape(x, (groups, -1)).sum(axis=1, dtype=np.float64) for x in pair)
        values += total / np.where(weight == 0, 1, weight)
        has_weight |= weight != 0
    return values, has_weight


def _check_entries(
    entries: Any, sizes: tuple[int, int], minimised: list[str], origin: str
) -> Losses:
    """Checks the entries that a task returned, and groups them by how they are reduced.

    An entry has as many rows as the piece, or after `gather` as all replicas' pieces. Its mean over
    the replicas is the same either way.
    """
    for name in (x for x in minimised if not isinstance(entries, Mapping) or x not in entries):
        raise UserError(f'{origin} must return a dict with the entry "{name}".')
    losses = Losses({}, {}, {})
    for name, entry in entries.items():
        if name in _RESERVED:
            raise UserError(
                f"{origin} gives the entry {name}, a name that Ropeway uses. Rename it."
            )
        is_wrapped = isinstance(entry, Weighted | Total | PerExample)
        values = jnp.asarray(entry.values if is_wrapped else entry)
        if not values.ndim or len(values) not in sizes or not (is_wrapped or values.ndim == 1):
            raise UserError(
                f"{origin} gives {name} as {shape_text(values.shape) or 'one number'} for a batch "
                f"of {sizes[0]}. Give one number for each example, or ropeway.Weighted(values, "
                "weights), and leave the mean over the batch to Ropeway."
            )
        if isinstance(entry, Weighted):
            weights = jax.lax.stop_gradient(jnp.asarray(entry.weights, jnp.float32))
            if weights.shape != values.shape:
                raise UserError(
                    f"{origin} gives {name} with values of {shape_text(values.shape)} and weights "
                    f"of {shape_text(weights.shape) or 'one number'}. Give both one shape."
                )
            losses.means[name] = [Term(values.astype(jnp.float32), weights)]
        elif not is_wrapped:
            losses.means[name] = [Term(values.astype(jnp.float32))]
        elif name in (*minimised, "loss"):
            raise UserError(f"{origin} must give {name} as plain or as ropeway.Weighted values.")
        else:
            (losses.totals if isinstance(entry, Total) else losses.per_example)[name] = values
    return losses


def _with_row_weights(losses: Losses, weights: jax.Array, minimised: list[str]) -> Losses:
    """Makes each row count by its weight [rows]. Over the whole data, the weights' mean is 1."""

    def weighed(x: jax.Array) -> jax.Array:
        own = weights if len(x) == len(weights) else gather(weights)
        return x * own.reshape(-1, *[1] * (x.ndim - 1))

    def weighted(name: str, term: Term) -> Term:
        if name in minimised:  # dividing by one batch's weights would mute the heaviest rows
            return term._replace(values=weighed(term.values))
        own = jnp.ones_like(term.values) if term.weights is None else term.weights
        return term._replace(weights=weighed(own))

    means = {name: [weighted(name, x) for x in terms] for name, terms in losses.means.items()}
    return losses._replace(means=means, totals=jax.tree.map(weighed, losses.totals))


def _with_sown_losses(
    losses: Losses, sown: dict[str, list[jax.Array]], rows: int, minimised: list[str]
) -> Losses:
    """Logs each loss that the model has sown, and adds its mean over the examples to the loss."""

    def by_example(values: jax.Array) -> jax.Array:
        values = jnp.asarray(values, jnp.float32)
        if values.shape[:1] == (rows,):
            return values.reshape(rows, -1).mean(axis=1)
        return jnp.broadcast_to(values.mean(), (rows,))

    sown_losses = {name: sum(map(by_example, x)) for name, x in sown.items() if is_sown_loss(name)}
    if not sown_losses:
        return losses
    added, summed = jnp.asarray(sum(sown_losses.values())), {}
    for name in minimised:
        (main,) = losses.means[name]
        # A weighted mean and a plain one have different divisors, and so stay two terms.
        is_plain = main.weights is None and main.values.shape == added.shape
        summed[name] = [Term(main.values + added)] if is_plain else [main, Term(added)]
    logged = {
        f"model_{name}" if name in losses.means else name: [Term(jnp.asarray(values))]
        for name, values in sown_losses.items()
    }
    return losses._replace(means=losses.means | logged | summed)
