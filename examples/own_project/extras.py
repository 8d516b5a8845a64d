import jax
import jax.numpy as jnp
import numpy as np

from ropeway import Event, Run, Validated


def focal_loss(logits: jax.Array, targets: jax.Array, gamma: int) -> jax.Array:
    """One loss for each example."""
    log_p = jax.nn.log_softmax(logits)
    return -(targets * (1 - jnp.exp(log_p)) ** gamma * log_p).sum(axis=1)


def confidence(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean probability of the true class."""
    return probabilities[np.arange(len(labels)), labels].mean()


def half_turn(images: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    return np.where(
        random.random_sample((len(images), 1, 1, 1)) < 0.5, images[:, ::-1, ::-1], images
    )


class GoodEnough:
    """Stops the training, by returning True."""

    def __init__(self, confidence: float, run: Run) -> None:
        self.confidence, self.run = confidence, run

    def __call__(self, event: Event) -> bool:
        if isinstance(event, Validated) and event.metrics["confidence"] >= self.confidence:
            self.run.tags({"good_enough_at": event.step})
            return True
        return False
