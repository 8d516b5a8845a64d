"""Distillation: a small model learns from a larger one's probabilities, and then from labels."""

from typing import Any

import jax
import optax

import ropeway


class Distillation(ropeway.Task):
    """Blends two cross-entropies. The teacher's share falls from all to half during training."""

    directions = {"accuracy": "max"}  # noqa: RUF012
    label_kind = "classes"

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def losses(
        self,
        model: Any,
        batch: dict[str, Any],
        teachers: dict[str, Any],
        step: jax.Array,
        total_steps: jax.Array,
    ) -> dict[str, Any]:
        logits, labels = model(batch["inputs"]), batch["labels"]
        targets = jax.nn.softmax(teachers["large"](batch["inputs"]) / self.temperature)
        soft = self.temperature**2 * optax.softmax_cross_entropy(logits / self.temperature, targets)
        hard = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        share = 1 - 0.5 * step / total_steps
        predicted = logits.argmax(axis=1)
        return {
            "loss": share * soft + (1 - share) * hard,
            "accuracy": predicted == labels,
            "agreement": predicted == targets.argmax(axis=1),
        }
