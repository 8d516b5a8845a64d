"""Training the members of an ensemble, each by its own loss."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from ropeway.pipelines.data.splits import Batch

Losses = TypeVar("Losses", bound=Callable[..., dict[str, Any]])


def for_each_member(losses: Losses) -> Losses:
    """Makes a task's `losses` train each member of a model that says `is_ensemble`.

    The loss of their mean would let members make up for each other, and they would be one model.
    """

    @functools.wraps(losses)
    def averaged(
        task: Any, model: Any, batch: Batch, training: bool, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        if not (training and getattr(model, "is_ensemble", False)):
            return losses(task, model, batch, training, *args, **kwargs)

        def of_one(outputs: jax.Array) -> dict[str, Any]:
            return losses(task, lambda _: outputs, batch, training, *args, **kwargs)

        entries = jax.vmap(of_one, 1, 1)(model(batch["inputs"], by_member=True))
        return {name: x.astype(float).mean(axis=1) for name, x in entries.items()}

    return cast(Losses, averaged)
