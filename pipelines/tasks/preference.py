"""The task that learns from pairs of a chosen and a rejected answer."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from ropeway.conf.schema import REFERENCE
from ropeway.errors import UserError
from ropeway.pipelines.data.fields.tokenizer import Tokenizer
from ropeway.pipelines.data.splits import Batch, Dataset, Split
from ropeway.pipelines.tasks.built_in import Entries, Model
from ropeway.pipelines.tasks.language_model import LanguageModel
from ropeway.pipelines.tasks.task import Evaluation, Facts, Weighted
from ropeway.ranges import Natural, Positive


class Preference(LanguageModel):
    """Direct preference optimization (DPO), after Rafailov and others, 2023.

    An answer's reward is `beta` times the log of how much likelier the model finds it than its
    teacher does. The margin is the chosen answer's reward less the rejected one's.
    """

    directions = {"loss": "min", "accuracy": "max", "margin": "max"}  # noqa: RUF012
    label_kind = "pairs"

    def __init__(
        self,
        vocabulary: int,
        window: int,
        tokenizer: Tokenizer | None = None,
        prompt: str | None = None,
        sample_tokens: Natural = 64,
        beta: Positive = 0.1,
    ) -> None:
        super().__init__(vocabulary, window, tokenizer, prompt, sample_tokens)
        self.beta = beta

    @staticmethod
    def measure(data: Dataset) -> Facts:
        if not data.source.vocabulary or data.example_shape[1:] != (2,):
            raise UserError(
                f"task=preference needs pairs of answers, and {data.source.origin} has other data. "
                "Use dataset=text."
            )
        return LanguageModel.measure(data)

    def losses(self, model: Model, batch: Batch, teachers: Mapping[str, Model]) -> Entries:  # type: ignore[override]
        ours, theirs = (self._of_answers(x, batch) for x in (model, teachers[REFERENCE]))
        rewards = self.beta * (ours - theirs)  # [rows, examples, 2]
        margin = rewards[..., 0] - rewards[..., 1]
        entries = {"loss": -jax.nn.log_sigmoid(margin), "accuracy": margin > 0, "margin": margin}
        exists = batch.get("has_example", jnp.ones_like(margin))
        return {name: Weighted(x, exists) for name, x in entries.items()}

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        return {}

    def baseline(self, train: Split, split: Split) -> dict[str, float]:
        """Scores a model that likes both answers equally, and tosses a coin."""
        return {"loss": math.log(2), "accuracy": 0.5}

    def predict(self, model: Model, inputs: jax.Array) -> dict[str, jax.Array]:
        """Gives the logits for rows of tokens, or for the chosen ones of pairs."""
        return super().predict(model, inputs[..., 0] if inputs.ndim == 3 else inputs)

    def _of_answers(self, model: Model, batch: Batch) -> jax.Array:
        """Returns the log-probability of each chosen and rejected answer [rows, examples, 2]."""
        if "owners" in batch:
            counted = jnp.where(batch["labels"] >= 0, self.log_probabilities(model, batch), 0)
            is_own = batch["owners"][..., None] == jnp.arange(2 * batch["has_example"].shape[1])
            return jnp.where(is_own, counted[..., None], 0).sum(axis=1).reshape(len(counted), -1, 2)
        sides = ({name: x[..., side] for name, x in batch.items()} for side in range(2))
        sums = [jnp.where(x["labels"] >= 0, self.log_probabilities(model, x), 0) for x in sides]
        return jnp.stack(sums, axis=-1).sum(axis=1, keepdims=True)
