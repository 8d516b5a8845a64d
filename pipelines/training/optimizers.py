"""Optax optimizers, with their settings' ranges, weight decay and clipping."""

from collections.abc import Callable

import jax
import optax

from ropeway.conf.build import build, parameters
from ropeway.conf.schema import OptimizerConfig
from ropeway.devices.target import Tree
from ropeway.ranges import Fraction, Positive


def sgd(learning_rate: Tree, momentum: Fraction, nesterov: bool) -> optax.GradientTransformation:
    return optax.sgd(learning_rate, momentum or None, nesterov)


def adam(
    learning_rate: Tree, b1: Fraction, b2: Fraction, eps: Positive
) -> optax.GradientTransformation:
    return optax.adam(learning_rate, b1, b2, eps)


def adamw(
    learning_rate: Tree,
    weight_decay: Tree,
    mask: Callable[[Tree], Tree],
    b1: Fraction,
    b2: Fraction,
    eps: Positive,
) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, b1, b2, eps, weight_decay=weight_decay, mask=mask)


def make_optimizer(
    config: OptimizerConfig, lr: Tree, weight_decay: Tree
) -> optax.GradientTransformation:
    """The whole update rule. `lr` and `weight_decay` may be traced.

    An optimizer with a `weight_decay` parameter applies the decay in its own way. For the
    others, it is added to the gradient.
    """
    chain = []
    if config.clip_norm is not None:
        chain.append(optax.clip_by_global_norm(config.clip_norm))
    if config.weight_decay and "weight_decay" not in parameters(config, "optimizer"):
        chain.append(optax.add_decayed_weights(weight_decay, _kernels))
    rule = build(config, "optimizer", learning_rate=lr, weight_decay=weight_decay, mask=_kernels)
    return optax.chain(*chain, rule)


def _kernels(params: Tree) -> Tree:
    return jax.tree.map(lambda x: x.ndim > 1, params)
