"""The training step: a pure function, written for one replica."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Rewrite, Tree, on_host
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.losses import Ratio, compute_losses, ratio_of
from ropeway.pipelines.training.network import Forward, Network
from ropeway.pipelines.training.optimizers import eval_params
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.state import Arrays, LossScale, StepInputs, TrainState, Weights
from ropeway.pipelines.training.trainable import Trainable


@dataclass(frozen=True, eq=False)
class TrainStep:
    """Takes one microbatch to its gradients, and a batch's last one on to the next weights."""

    network: Network
    task: Task
    # Its `update` is also given `learning_rate` and `weight_decay`, if it takes extra arguments.
    optimizer: optax.GradientTransformation
    schedule: optax.Schedule = field(default_factory=lambda: optax.constant_schedule(1.0))
    replicas: Replicas = field(default_factory=lambda: Replicas(1))
    rewrite: Rewrite = operator.call
    trainable: Trainable = field(default_factory=Trainable)
    ema: float | None = None
    eval_params: Callable[[Tree, Arrays], Arrays] = eval_params
    repeats_randomness: bool = False  # on each piece of a batch, as the first release did
    logs_grad_norm: bool = True

    def __call__(self, state: TrainState, now: StepInputs, batch: Batch) -> tuple[TrainState, Tree]:
        # Sharded sums have no room for a replica's own gradients, which are therefore not kept.
        waits = state.gradients is not None and not self.replicas.are_sharded
        gradients, forward = self.gradients(state, now, batch, averaged=not waits)
        outputs = forward.result | {"lr": [Ratio(self.learning_rate(now))]}
        if state.gradients is None:
            whole = divided(gradients)
            return self.update(state, now, whole, forward.statistics), outputs | self._norm(whole)
        count = self.replicas.microbatches
        so_far = optax.tree.add_scale(state.gradients, 1 / count, gradients)
        is_last = now.microbatch == count - 1
        mean = partial(self.replicas.mean_if, is_last)
        total, last = self._averaged(so_far, forward, mean) if waits else (so_far, forward)
        updated = self.update(state, now, whole := divided(total), last.statistics)
        updated = updated._replace(gradients=optax.tree.zeros_like(so_far))
        weights = state.weights._replace(statistics=forward.statistics)
        waiting = state._replace(weights=weights, gradients=so_far)
        # What is frozen stays the very same array, which a target then need not copy.
        chosen = jax.tree.map(
            lambda new, old: old if new is old else jnp.where(is_last, new, old), updated, waiting
        )
        return chosen, outputs | self._norm(whole, is_last)

    def _norm(self, gradients: Arrays, is_whole: Tree = True) -> dict[str, list[Ratio]]:
        """The entry `grad_norm`. A step that fp16 skips for its overflow has no weight in it."""
        if not self.logs_grad_norm:
            return {}
        norm = optax.tree.norm(gradients)
        counts = jnp.isfinite(norm) & is_whole
        return {"grad_norm": [Ratio(jnp.where(counts, norm, 0), counts.astype(norm.dtype))]}

    def gradients(
        self, state: TrainState, now: StepInputs, batch: Batch, *, averaged: bool = True
    ) -> tuple[list[Ratio], Forward]:
        """The gradient of each term of the loss, `averaged` over the replicas, and the own pass."""

        def loss_terms(learning: Arrays) -> tuple[list[jax.Array], Forward]:
            weights = state.weights._replace(params=state.weights.params | learning)
            forward = self.rewrite(lambda: self.forward(weights, now, batch))
            return [term.total for term in forward.result["loss"]], forward

        learning = self.trainable.of(state.weights.params)
        totals, pull_back, forward = jax.vjp(loss_terms, learning, has_aux=True)
        scale = np.float32(1) if state.loss_scale is None else state.loss_scale.value
        gradients = []
        for seed, term in zip(np.eye(len(totals), dtype="f4"), forward.result["loss"], strict=True):
            (scaled,) = pull_back([scale * one for one in seed])
            gradients.append(Ratio(scaled, term.weight))
        if averaged:
            gradients, forward = self._averaged(gradients, forward, self.replicas.mean)
        if state.loss_scale is not None:
            gradients = [x._replace(total=optax.tree.scale(1 / scale, x.total)) for x in gradients]
        return gradients, forward

    def _averaged(
        self, gradients: list[Ratio], forward: Forward, mean: Callable[[Tree], Tree]
    ) -> tuple[list[Ratio], Forward]:
        """Over the replicas. So are statistics that each took alone, as all keep one state."""
        if self.network.sync_batch_norm:
            return mean(gradients), forward
        own = {name: forward.statistics[name] for name in self.network.batch_statistics}
        gradients, own = mean((gradients, self.trainable.of(own)))
        return gradients, forward._replace(statistics=forward.statistics | own)

    def forward(self, weights: Weights, now: StepInputs, batch: Batch) -> Forward:
        """A pass in training mode, whose `result` has the ratios of each logged entry."""
        replicas = replace(self.replicas, microbatch=now.microbatch)
        is_cut = replicas.pieces > 1 and not self.repeats_randomness
        forward = compute_losses(
            self.network,
            self.task,
            weights,
            batch,
            training=True,
            randomness=Randomness(now.key(), replicas, piece=replicas.piece if is_cut else None),
            label_smoothing=now.label_smoothing,
            frozen=self.trainable.frozen,
        )
        with jax.named_scope("loss"):
            ratios = {name: list(map(ratio_of, x)) for name, x in forward.result.means.items()}
        return forward._replace(result=ratios)

    def learning_rate(self, now: StepInputs) -> jax.Array:
        return now.lr * self.schedule(now.step)

    @jax.named_scope("optimizer")
    def update(
        self, state: TrainState, now: StepInputs, gradients: Arrays, statistics: Arrays
    ) -> TrainState:
        """The state that follows from a whole batch's gradients."""
        before = self.trainable.of(state.weights.params)
        updates, moments = optax.with_extra_args_support(self.optimizer).update(
            gradients,
            state.optimizer,
            before,
            learning_rate=self.learning_rate(now),
            weight_decay=now.weight_decay,
        )
        params = optax.apply_updates(before, self.trainable.scaled(updates))
        loss_scale = state.loss_scale
        if loss_scale is not None:
            finite = jnp.isfinite(optax.tree.norm(gradients))
            params, moments = optax.tree.where(finite, (params, moments), (before, state.optimizer))
            loss_scale = loss_scale.adjusted(finite)
        weights = Weights(state.weights.params | params, statistics)
        after = TrainState(weights, moments, loss_scale, average=None)
        if self.ema is None:
            return after
        # Lower at first, or the initial weights would linger for thousands of steps.
        decay = jnp.minimum(self.ema, (1 + now.step) / (10 + now.step))
        assert state.average
        earlier = state.average.arrays
        moving = self.trainable.of(self.eval_weights(after).arrays)
        moved = optax.incremental_update(moving, self.trainable.of(earlier), 1 - decay)
        return after._replace(average=state.average.filled(earlier | moved))

    def eval_weights(self, state: TrainState) -> Weights:
        """What is validated and kept: the moving average, or else the optimizer's own choice."""
        if state.average is not None:
            return state.average
        params = state.weights.params
        chosen = self.eval_params(state.optimizer, self.trainable.of(params))
        return state.weights._replace(params=params | chosen)

    def initial_state(self, weights: Weights) -> TrainState:
        """The state before the first step, as a checkpoint holds it."""
        with on_host():
            moments = jax.jit(self.optimizer.init)(self.trainable.of(weights.params))
        return self._state(weights, jax.device_get(moments))

    def state_shapes(self) -> TrainState:
        shapes = self.network.shapes
        return self._state(
            shapes, jax.eval_shape(self.optimizer.init, self.trainable.of(shapes.params))
        )

    def with_accumulators(self, state: TrainState, now: StepInputs, batch: Batch) -> TrainState:
        """With the shapes in which microbatches add up their gradients, if a batch has several."""
        if self.replicas.microbatches == 1:
            return state
        alone = replace(self, replicas=Replicas(1))
        terms = jax.eval_shape(alone.forward, self.network.shapes, now, batch).result["loss"]
        like = [Ratio(self.trainable.of(state.weights.params), term.weight) for term in terms]
        return state._replace(gradients=like)

    def _state(self, weights: Weights, moments: Tree) -> TrainState:
        loss_scale = LossScale() if self.network.precision == "fp16" else None
        return TrainState(weights, moments, loss_scale, None if self.ema is None else weights)


def divided(gradients: list[Ratio]) -> Arrays:
    """The gradient of the loss. A term without any weight, as in a batch of padding, adds none."""
    means = [
        total if weight is None else optax.tree.scale(1 / jnp.where(weight == 0, 1, weight), total)
        for total, weight in gradients
    ]
    return means[0] if len(means) == 1 else optax.tree.add(*means)
