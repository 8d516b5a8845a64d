"""The training step: a pure function, written for one replica."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ropeway.conf.schema import OptimizerConfig
from ropeway.devices.replicas import Replicas
from ropeway.devices.runtime import on_host
from ropeway.devices.target import Rewrite, Tree
from ropeway.pipelines.training.network import Forward, Network
from ropeway.pipelines.training.optimizers import make_optimizer
from ropeway.pipelines.training.state import Arrays, Clock, LossScale, TrainState, Weights
from ropeway.pipelines.training.tuning import Tuning

Objective = Callable[[jax.Array, jax.Array], jax.Array]  # logits, targets -> losses [batch]


def targets_of(labels: jax.Array, classes: int) -> jax.Array:
    """Class indices [batch] or one-hot rows -> probabilities [batch, classes]"""
    return labels if labels.ndim == 2 else jax.nn.one_hot(labels, classes)


@dataclass(frozen=True)
class TrainStep:
    network: Network
    objective: Objective
    optimizer: OptimizerConfig
    schedule: optax.Schedule
    replicas: Replicas
    rewrite: Rewrite
    tuning: Tuning
    class_weights: np.ndarray | None
    ema: float | None

    def __call__(self, state: TrainState, clock: Clock, batch: Tree) -> tuple[TrainState, Arrays]:
        gradients, (forward, outputs) = self.gradients(state, clock, batch)
        if state.gradients is None:
            state, lr = self.update(state, clock, gradients, forward.statistics)
            return state, outputs | {"lr": lr}
        total = optax.tree.add_scale(state.gradients, 1 / self.replicas.parts, gradients)
        updated, lr = self.update(state, clock, total, forward.statistics)
        updated = updated._replace(gradients=optax.tree.zeros_like(total))
        weights = state.weights._replace(statistics=forward.statistics)
        waiting = state._replace(weights=weights, gradients=total)
        is_last = clock.part == self.replicas.parts - 1
        return optax.tree.where(is_last, updated, waiting), outputs | {"lr": lr}

    def gradients(
        self, state: TrainState, clock: Clock, batch: Tree
    ) -> tuple[Arrays, tuple[Forward, Arrays]]:
        """The gradient of the global batch's mean loss, and this replica's own results."""
        scale = 1.0 if state.loss_scale is None else state.loss_scale.value

        def scaled_loss(learning: Arrays) -> tuple[jax.Array, tuple[Forward, Arrays]]:
            weights = state.weights._replace(params=state.weights.params | learning)
            replicas, frozen = replace(self.replicas, part=clock.part), self.tuning.frozen
            forward = self.rewrite(
                lambda: self.network.apply(
                    weights, batch["inputs"], key=clock.key(), replicas=replicas, frozen=frozen
                )
            )
            with jax.named_scope("loss"):
                targets = targets_of(batch["labels"], forward.logits.shape[1])
                smoothed = optax.smooth_labels(targets, clock.label_smoothing)
                losses = self.objective(forward.logits, smoothed)
                if self.class_weights is not None:
                    losses *= (targets * self.class_weights).sum(axis=1)
                loss = losses.mean()
                accuracy = (forward.logits.argmax(1) == targets.argmax(1)).mean()
            return loss * scale, (forward, {"loss": loss, "accuracy": accuracy})

        learning = self.tuning.learning(state.weights.params)
        gradients, results = jax.grad(scaled_loss, has_aux=True)(learning)
        return jax.tree.map(lambda g: g / scale, self.replicas.mean(gradients)), results

    @jax.named_scope("optimizer")
    def update(
        self, state: TrainState, clock: Clock, gradients: Arrays, statistics: Arrays
    ) -> tuple[TrainState, jax.Array]:
        """The next state, and the learning rate that led to it."""
        lr = clock.lr * self.schedule(clock.step)
        rule = make_optimizer(self.optimizer, lr, clock.weight_decay)
        before = self.tuning.learning(state.weights.params)
        updates, moments = rule.update(gradients, state.optimizer, before)
        params = optax.apply_updates(before, jax.tree.map(jnp.multiply, updates, self.tuning.rates))
        loss_scale = state.loss_scale
        if loss_scale is not None:
            finite = jnp.stack([jnp.isfinite(g).all() for g in gradients.values()]).all()
            kept = before, state.optimizer
            params, moments = optax.tree.where(finite, (params, moments), kept)
            loss_scale = loss_scale.adjusted(finite)
        weights, average = Weights(state.weights.params | params, statistics), None
        if self.ema is not None:
            # Lower at first, or the initial weights would linger for thousands of steps.
            decay = jnp.minimum(self.ema, (1 + clock.step) / (10 + clock.step))
            average = optax.incremental_update(weights, state.average, 1 - decay)
        return TrainState(weights, moments, loss_scale, average), lr

    def initial_state(self, weights: Weights) -> TrainState:
        with on_host():
            moments = jax.device_get(jax.jit(self._initial_moments)(weights.params))
        return self._state(weights, moments)

    def state_shapes(self) -> TrainState:
        moments = jax.eval_shape(self._initial_moments, self.network.shapes.params)
        return self._state(self.network.shapes, moments)

    def _initial_moments(self, params: Arrays) -> Tree:
        rule = make_optimizer(self.optimizer, lr=np.float32(0), weight_decay=np.float32(0))
        return rule.init(self.tuning.learning(params))

    def _state(self, weights: Weights, moments: Tree) -> TrainState:
        loss_scale = LossScale() if self.network.precision == "fp16" else None
        learning = self.tuning.learning(weights.params)
        zeros = {name: np.zeros(x.shape, x.dtype) for name, x in learning.items()}
        return TrainState(
            weights,
            moments,
            loss_scale,
            average=None if self.ema is None else weights,
            gradients=zeros if self.replicas.parts > 1 else None,
        )
