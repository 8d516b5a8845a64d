"""Optax optimizers, with their settings' ranges, and with hyperparameters that come at run time."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from ropeway.devices.target import Tree
from ropeway.ranges import Fraction, Positive


def sgd(learning_rate: Tree, momentum: Fraction, nesterov: bool) -> optax.GradientTransformation:
    """Gradient descent, with momentum unless that is 0."""
    return optax.sgd(learning_rate, momentum or None, nesterov)


def adam(
    learning_rate: Tree, b1: Fraction, b2: Fraction, eps: Positive
) -> optax.GradientTransformation:
    """Optax's Adam."""
    return optax.adam(learning_rate, b1, b2, eps)


def adamw(
    learning_rate: Tree,
    weight_decay: Tree,
    mask: Callable[[Tree], Tree],
    b1: Fraction,
    b2: Fraction,
    eps: Positive,
) -> optax.GradientTransformation:
    """Adam with weight decay that is decoupled from the gradient."""
    return optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=mask)


def with_hyperparameters(
    rule: Callable[[Tree, Tree], optax.GradientTransformation],
) -> optax.GradientTransformationExtraArgs:
    """A transformation whose `update` takes the `learning_rate` and `weight_decay` of `rule`.

    Unlike `optax.inject_hyperparams`, it keeps neither in the state, so a checkpoint holds none.
    """

    def init(params: Tree) -> Tree:
        return rule(np.float32(0), np.float32(0)).init(params)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **values: Tree
    ) -> tuple[Tree, Tree]:
        return rule(values["learning_rate"], values["weight_decay"]).update(updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def eval_params(state: Tree, params: Tree) -> Tree:
    """The parameters to evaluate, which some optimizers keep apart from those that they train."""
    for keeper in keepers_of_eval_params(state):
        if isinstance(keeper, optax.contrib.ScheduleFreeState):
            params = optax.contrib.schedule_free_eval_params(keeper, params)
        else:
            params = keeper.eval_params(params)
    return params


def keepers_of_eval_params(state: Tree) -> list[Any]:
    """The parts of an optimizer's state that are schedule-free, or have a method `eval_params`."""

    def is_keeper(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState) or hasattr(node, "eval_params")

    return list(filter(is_keeper, jax.tree.leaves(state, is_leaf=is_keeper)))
