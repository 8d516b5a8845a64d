"""The training step: a pure function, written for one replica."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ropeway.devices.precision import with_wide_sums
from ropeway.devices.replicas import Replicas
from ropeway.devices.target import Rewrite, Tree, on_host
from ropeway.pipelines.data.splits import Batch
from ropeway.pipelines.system.array_files import IN_MEMORY, Staging
from ropeway.pipelines.tasks.task import Task
from ropeway.pipelines.training.losses import Ratio, compute_losses, ratio_of
from ropeway.pipelines.training.network import Forward, Network
from ropeway.pipelines.training.optimizers import eval_params
from ropeway.pipelines.training.randomness import Randomness
from ropeway.pipelines.training.state import Arrays, LossScale, StepInputs, TrainState, Weights
from ropeway.pipelines.training.teachers import Lesson, Teacher, held_arrays, held_shapes
from ropeway.pipelines.training.trainable import Trainable

Metrics = dict[str, list[Ratio]]  # each logged entry's terms, whose totals and weights are scalars


@dataclass(frozen=True, eq=False)
class TrainStep:
    """The function that a target compiles: forward pass, backward pass and optimizer update.

    Losses and their gradients are kept as `Ratio`s, and are divided only after all replicas and
    microbatches have been added up. Masks and padding therefore give the result of one big batch.
    """

    network: Network
    task: Task
    # Its `update` is also given `learning_rate` and `weight_decay`, if it takes extra arguments.
    optimizer: optax.GradientTransformation
    schedule: optax.Schedule = field(default_factory=lambda: optax.constant_schedule(1.0))
    replicas: Replicas = field(default_factory=lambda: Replicas(1))
    rewrite: Rewrite = operator.call  # lets the target put faster kernels into the forward pass
    trainable: Trainable = field(default_factory=Trainable)
    ema: float | None = None  # the decay of the weights' exponential moving average
    logs_grad_norm: bool = True
    teachers: Mapping[str, Teacher] = field(default_factory=dict)
    loss: str = "loss"  # the task's entry that is minimised

    def __call__(
        self, state: TrainState, step_inputs: StepInputs, batch: Batch
    ) -> tuple[TrainState, Metrics]:
        """Trains on this replica's piece [rows, ...] of one microbatch.

        Returns the next state, and the piece's metrics for the host to reduce.
        """
        accumulates = state.gradients is not None
        # Accumulation needs only one all-reduce, after the last microbatch. With FSDP, however, the
        # accumulators are sharded and cannot hold a replica's own gradients until then.
        defers_all_reduce = accumulates and not self.replicas.are_sharded

        terms, forward = self.gradients(state, step_inputs, batch, averaged=not defers_all_reduce)
        metrics = forward.result | {"lr": [Ratio(self.learning_rate(step_inputs))]}
        if accumulates:
            state, grad_norm = self._accumulate(
                state, step_inputs, terms, forward, defers_all_reduce
            )
            return state, metrics | grad_norm
        gradients = loss_gradient(terms)
        state = self.update(state, step_inputs, gradients, forward.statistics)
        return state, metrics | self._grad_norm(gradients)

    def forward(self, state: TrainState, step_inputs: StepInputs, batch: Batch) -> Forward:
        """Runs the task on a piece [rows, ...] in training mode. The `result` is `Metrics`."""
        replicas = replace(self.replicas, microbatch=step_inputs.microbatch)
        randomness = Randomness(
            step_inputs.key(), replicas, piece=replicas.piece if replicas.pieces > 1 else None
        )
        now = step_inputs.step, step_inputs.total_steps, step_inputs.label_smoothing
        forward = compute_losses(
            self.network,
            self.task,
            state.weights,
            batch,
            training=True,
            randomness=randomness,
            lesson=Lesson(*now, self.teachers, state.teachers, state.average),
            frozen=self.trainable.frozen,
        )
        with jax.named_scope("loss"):
            metrics = {name: list(map(ratio_of, x)) for name, x in forward.result.means.items()}
        return forward._replace(result=metrics)

    def gradients(
        self, state: TrainState, step_inputs: StepInputs, batch: Batch, *, averaged: bool = True
    ) -> tuple[list[Ratio], Forward]:
        """Returns the gradient of each term of the loss, and this replica's forward pass.

        Each `Ratio` has a `total` shaped like the trainable parameters, and the term's scalar
        `weight`. With `averaged`, both are all-reduced. `loss_gradient` makes one gradient of them.
        """

        def loss_totals(params: Arrays) -> tuple[list[jax.Array], Forward]:
            weights = state.weights._replace(params=state.weights.params | params)
            traced = state._replace(weights=weights)
            forward = self.rewrite(lambda: self.forward(traced, step_inputs, batch))
            return [term.total for term in forward.result[self.loss]], forward

        params = self.trainable.select(state.weights.params)
        totals, pull_back, forward = jax.vjp(loss_totals, params, has_aux=True)
        scale = np.float32(1) if state.loss_scale is None else state.loss_scale.value
        # Each term has its own divisor, which is not known yet, and so needs its own backward pass.
        terms, one_hots = [], np.eye(len(totals), dtype="f4")
        for one_hot, loss_term in zip(one_hots, forward.result[self.loss], strict=True):
            backward = partial(pull_back, [scale * x for x in one_hot])
            (scaled_gradient,) = with_wide_sums(backward, self.network.precision)
            terms.append(Ratio(scaled_gradient, loss_term.weight))
        if averaged:
            terms, forward = self._all_reduce(terms, forward, self.replicas.mean)
        if state.loss_scale is not None:
            terms = [x._replace(total=optax.tree.scale(1 / scale, x.total)) for x in terms]
        return terms, forward

    @jax.named_scope("optimizer")
    def update(
        self, state: TrainState, step_inputs: StepInputs, gradients: Arrays, statistics: Arrays
    ) -> TrainState:
        """Applies a whole batch's gradients, and returns the next state with these statistics."""
        old_params = self.trainable.select(state.weights.params)
        updates, opt_state = optax.with_extra_args_support(self.optimizer).update(
            gradients,
            state.optimizer,
            old_params,
            learning_rate=self.learning_rate(step_inputs),
            weight_decay=step_inputs.weight_decay,
        )
        params = optax.apply_updates(old_params, self.trainable.scaled(updates))
        loss_scale = state.loss_scale
        if loss_scale is not None:  # fp16 skips an update whose gradients have overflowed
            is_finite = jnp.isfinite(optax.tree.norm(gradients))
            params, opt_state = optax.tree.where(
                is_finite, (params, opt_state), (old_params, state.optimizer)
            )
            loss_scale = loss_scale.adjusted(is_finite)
        weights = Weights(state.weights.params | params, statistics)
        state = state._replace(weights=weights, optimizer=opt_state, loss_scale=loss_scale)
        return self.averaged(state, step_inputs)

    def averaged(self, state: TrainState, step_inputs: StepInputs) -> TrainState:
        """Returns the state with its moving average, if it has one, moved towards the weights."""
        if self.ema is None:
            return state
        # The decay starts low, or the initial weights would linger for thousands of steps.
        decay = jnp.minimum(self.ema, (1 + step_inputs.step) / (10 + step_inputs.step))
        assert state.average
        old_average = state.average.arrays
        latest = self.trainable.select(self.eval_weights(state._replace(average=None)).arrays)
        floats = {k: x for k, x in latest.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        earlier = {name: old_average[name] for name in floats}  # a counter is only copied
        new_average = latest | optax.incremental_update(floats, earlier, 1 - decay)
        return state._replace(average=state.average.with_values(old_average | new_average))

    def learning_rate(self, step_inputs: StepInputs) -> jax.Array:
        """Returns the base learning rate times the schedule's factor for this step."""
        return step_inputs.lr * self.schedule(step_inputs.step)

    def _accumulate(
        self,
        state: TrainState,
        step_inputs: StepInputs,
        terms: list[Ratio],
        forward: Forward,
        needs_all_reduce: bool,
    ) -> tuple[TrainState, Metrics]:
        """Adds a microbatch's gradients to the state, and applies them after the batch's last.

        Every microbatch computes the update, and `jnp.where` discards it for all but the last.
        Returns the next state and the entry `grad_norm`.
        """
        microbatches = self.replicas.microbatches
        accumulated = optax.tree.add_scale(state.gradients, 1 / microbatches, terms)
        is_last = step_inputs.microbatch == microbatches - 1

        batch_terms, batch_forward = accumulated, forward
        if needs_all_reduce:
            mean_if_last = partial(self.replicas.mean_if, is_last)
            batch_terms, batch_forward = self._all_reduce(accumulated, forward, mean_if_last)
        gradients = loss_gradient(batch_terms)
        if_last = self.update(state, step_inputs, gradients, batch_forward.statistics)
        if_last = if_last._replace(gradients=optax.tree.zeros_like(accumulated))

        # Only batch norm follows each microbatch. Other statistics change once in a step.
        norms = {name: forward.statistics[name] for name in self.network.batch_statistics}
        weights = state.weights._replace(statistics=state.weights.statistics | norms)
        if_not_last = state._replace(weights=weights, gradients=accumulated)

        def select(new: jax.Array, old: jax.Array) -> jax.Array:
            # A frozen array stays the same object, so that the target need not copy it.
            return old if new is old else jnp.where(is_last, new, old)

        return jax.tree.map(select, if_last, if_not_last), self._grad_norm(gradients, is_last)

    def _all_reduce(
        self, terms: list[Ratio], forward: Forward, mean: Callable[[Tree], Tree]
    ) -> tuple[list[Ratio], Forward]:
        """Averages the gradients over the replicas.

        Without synchronised batch norm, each replica has computed its own running statistics. The
        same all-reduce averages those too, because all replicas must keep the same state.
        """
        if self.network.sync_batch_norm:
            return mean(terms), forward
        statistics = {name: forward.statistics[name] for name in self.network.batch_statistics}
        terms, statistics = mean((terms, self.trainable.select(statistics)))
        return terms, forward._replace(statistics=forward.statistics | statistics)

    def _grad_norm(self, gradients: Arrays, is_whole_batch: Tree = True) -> Metrics:
        """Returns the entry `grad_norm`, which ignores partial batches and fp16 overflows."""
        if not self.logs_grad_norm:
            return {}
        norm = optax.tree.norm(gradients)
        is_valid = jnp.isfinite(norm) & is_whole_batch
        return {"grad_norm": [Ratio(jnp.where(is_valid, norm, 0), is_valid.astype(norm.dtype))]}

    def eval_weights(self, state: TrainState) -> Weights:
        """Returns the weights to validate and save: the moving average, if there is one.

        Otherwise they are the trained weights, or those that the optimizer keeps for evaluation.
        """
        if state.average is not None:
            return state.average
        params = state.weights.params
        for_evaluation = eval_params(state.optimizer, self.trainable.select(params))
        return state.weights._replace(params=params | for_evaluation)

    def initial_state(self, weights: Weights, staging: Staging = IN_MEMORY) -> TrainState:
        """Returns the state before the first step. Like a checkpoint, it has no accumulators."""
        params = self.trainable.select(weights.params)
        shapes = jax.eval_shape(self.optimizer.init, params)

        def leaves() -> Iterator[np.ndarray]:
            for group in staging.groups(jax.tree.leaves(shapes)):
                with on_host():
                    arrays = jax.device_get(self._optimizer_leaves(params, group.start, group.stop))
                yield from arrays

        return self._new_state(weights, staging.kept(shapes, leaves()), held_arrays(self.teachers))

    @cached_property
    def _optimizer_leaves(self) -> Callable[[Arrays, int, int], list[jax.Array]]:
        def leaves(params: Arrays, start: int, stop: int) -> list[jax.Array]:
            return jax.tree.leaves(self.optimizer.init(params))[start:stop]

        return jax.jit(leaves, static_argnums=(1, 2))

    def state_shapes(self) -> TrainState:
        """Returns the shapes and types of `initial_state`, without computing it."""
        shapes = self.network.shapes
        opt_state = jax.eval_shape(self.optimizer.init, self.trainable.select(shapes.params))
        return self._new_state(shapes, opt_state, held_shapes(self.teachers))

    def with_accumulators(
        self, shapes: TrainState, step_inputs: StepInputs, batch: Batch
    ) -> TrainState:
        """Adds the gradient accumulators to a state's shapes, if there are several microbatches."""
        if self.replicas.microbatches == 1:
            return shapes
        one_replica = replace(self, replicas=Replicas(1))
        forward = jax.eval_shape(one_replica.forward, shapes, step_inputs, batch)
        params = self.trainable.select(shapes.weights.params)
        return shapes._replace(
            gradients=[Ratio(params, x.weight) for x in forward.result[self.loss]]
        )

    def _new_state(self, weights: Weights, opt_state: Tree, held: Tree) -> TrainState:
        loss_scale = LossScale() if self.network.precision == "fp16" else None
        average = None if self.ema is None else weights
        return TrainState(weights, opt_state, loss_scale, average, teachers=held)


def loss_gradient(terms: list[Ratio]) -> Arrays:
    """Returns the gradient of the loss: the sum of each term's gradient divided by its weight.

    A term whose weight is zero, as in a batch of padding, adds nothing.
    """
    means = [
        total if weight is None else optax.tree.scale(1 / jnp.where(weight == 0, 1, weight), total)
        for total, weight in terms
    ]
    return means[0] if len(means) == 1 else optax.tree.add(*means)
