"""What it means for two ways of training to match.

Rounding grows with every step, and by chance far more on some seeds. So the first step's
gradients must agree on every seed, and the weights after all steps in the median over seeds.
"""

import functools
from dataclasses import replace

import numpy as np

from tests.support.driving import stage
from tests.support.own import PLAIN

SEEDS = range(5)
DATA = "dataset.val_fraction=0 dataset.test_fraction=0"


EXPERIMENTS = {
    "lenet5": "model=lenet5",
    "dropout": "model=mlp optimizer=adam schedule=cosine",
    "batch_norm": "model=resnet_block",
    "users_own": PLAIN,
}


@functools.cache
def trajectories(overrides, steps):
    """For each seed: the first gradients, and the weights after `steps`."""
    with stage(f"{DATA} train.steps={steps} {overrides}") as built:
        trainer, results = built.trainer, []
        for seed in SEEDS:
            batches = replace(built.batches, seed=seed)
            trainer.start(trainer.step.initial_state(built.assembly.network.initial_weights(seed)))
            trainer.program.run(*batches.chunk(range(1)))
            gradients = _first_gradients(trainer.read().optimizer)
            if steps > 1:
                trainer.program.run(*batches.chunk(range(1, steps)))
            results.append((gradients, trainer.read().weights.arrays))
    return results


def _first_gradients(optimizer_state):
    """After one step, momentum holds the gradient, and Adam's first moment a tenth of it."""
    if isinstance(optimizer_state, dict):  # a state for each of a task's turns
        return {k: x for own in optimizer_state.values() for k, x in _first_gradients(own).items()}
    state = optimizer_state[-1][0]
    return state.trace if hasattr(state, "trace") else {k: 10 * x for k, x in state.mu.items()}


def largest_difference(these, those):
    assert these.keys() == those.keys()
    return max(np.abs(these[name] - those[name]).max() for name in these)


def assert_matches(experiment, placement, steps, tolerance):
    ours = trajectories(f"{experiment} {placement}", steps)
    reference = trajectories(f"{experiment} device=cpu", steps)
    gradients, weights = np.transpose(
        [list(map(largest_difference, *pair)) for pair in zip(ours, reference, strict=True)]
    )
    print(f"gradients {gradients.max():.1e}, weights {np.median(weights):.1e}")
    assert gradients.max() < tolerance
    assert np.median(weights) < tolerance
