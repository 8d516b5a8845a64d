"""The built-in Optax optimizers, and a wrapper that gives them hyperparameters at run time.

The annotations of their parameters are the ranges that the config is checked against.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from ropeway.devices.target import Tree
from ropeway.ranges import Fraction, Positive


def sgd(learning_rate: Tree, momentum: Fraction, nesterov: bool) -> optax.GradientTransformation:
    """Returns stochastic gradient descent, with momentum unless `momentum` is 0."""
    return optax.sgd(learning_rate, momentum or None, nesterov)


def adam(
    learning_rate: Tree, b1: Fraction, b2: Fraction, eps: Positive
) -> optax.GradientTransformation:
    """Returns Optax's Adam."""
    return optax.adam(learning_rate, b1, b2, eps)


def adamw(
    learning_rate: Tree,
    weight_decay: Tree,
    mask: Callable[[Tree], Tree],
    b1: Fraction,
    b2: Fraction,
    eps: Positive,
) -> optax.GradientTransformation:
    """Returns Adam with weight decay that is decoupled from the gradient."""
    return optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=mask)


def with_hyperparameters(
    make_optimizer: Callable[[Tree, Tree], optax.GradientTransformation],
) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer whose `update` takes `learning_rate` and `weight_decay` as keywords.

    Each update passes the two to `make_optimizer`. Unlike `optax.inject_hyperparams`, this keeps
    neither in the optimizer's state, so a checkpoint holds neither.
    """

    def init(params: Tree) -> Tree:
        return make_optimizer(np.float32(0), np.float32(0)).init(params)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **values: Tree
    ) -> tuple[Tree, Tree]:
        optimizer = make_optimizer(values["learning_rate"], values["weight_decay"])
        return optimizer.update(updates, state, params)

    return optax.GradientTransformationExtraArgs(init, update)


def eval_params(state: Tree, params: Tree) -> Tree:
    """Returns the parameters to evaluate, which some optimizers keep apart from those trained."""
    for keeper in eval_param_states(state):
        if isinstance(keeper, optax.contrib.ScheduleFreeState):
            params = optax.contrib.schedule_free_eval_params(keeper, params)
        else:
            params = keeper.eval_params(params)
    return params


def eval_param_states(state: Tree) -> list[Any]:
    """Returns the nodes of an optimizer's state that are schedule-free or have `eval_params`."""

    def is_keeper(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState) or hasattr(node, "eval_params")

    return list(filter(is_keeper, jax.tree.leaves(state, is_leaf=is_keeper)))
