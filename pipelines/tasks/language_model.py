"""The task that predicts the next token at each position."""

import math
from collections.abc import Iterator, Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ropeway.arguments import parameters_of
from ropeway.errors import UserError, shape_text
from ropeway.models.attention import Packed
from ropeway.models.gpt import Targets
from ropeway.pipelines.data.fields.sampling import Prompting, Sampling, as_text, generate_tokens
from ropeway.pipelines.data.fields.tokenizer import TextError, Tokenizer
from ropeway.pipelines.data.fields.values import blocks
from ropeway.pipelines.data.splits import Batch, Dataset, Split
from ropeway.pipelines.tasks.built_in import Entries, Model
from ropeway.pipelines.tasks.decoding import decoder_of
from ropeway.pipelines.tasks.task import Artifacts, BoundModel, Evaluation, Facts, Task, Weighted
from ropeway.ranges import Direction, LabelKind, Natural

_OPENING_TOKENS = 8  # how much of a plain text serves as the prompt for a sample
_BASELINE_TOKENS = 2**21  # the baseline reads about this many tokens of a split, at most
_LARGEST_EXPONENT = 700  # `math.exp` overflows a little above this


class LanguageModel(Task):
    """Trains on the cross-entropy per token, in nats. Tokens with a negative label are ignored."""

    directions: Mapping[str, Direction] = {"loss": "min", "perplexity": "min"}
    label_kind: ClassVar[LabelKind] = "numbers"
    facts_go_with_the_head = False

    def __init__(
        self,
        vocabulary: int,
        window: int,
        tokenizer: Tokenizer | None = None,
        prompt: str | None = None,
        sample_tokens: Natural = 64,
    ) -> None:
        self.vocabulary, self.window, self.tokenizer = vocabulary, window, tokenizer
        self.sample_tokens, self.units = sample_tokens, {"tokens": window}
        self._prompt: list[int] = []
        try:
            if tokenizer and prompt is not None:
                self._prompt = Prompting(tokenizer, window).ids(prompt)
        except TextError as error:
            raise UserError(f"task.prompt {error}. Change it.") from None

    @property
    def can_write(self) -> bool:
        """Whether it turns tokens into text, which it cannot for a dataset of bare ids."""
        return self.tokenizer is not None

    @staticmethod
    def measure(data: Dataset) -> Facts:
        return {"vocabulary": LanguageModel.output_size(data), "window": data.example_shape[0]}

    @staticmethod
    def output_size(data: Dataset) -> int:
        source = data.source
        if source.vocabulary:
            return Task.output_size(data)
        arrays = [x for split in source.parts.values() for x in (split.inputs, split.labels)]
        shape = getattr(arrays[0], "shape", ())
        are_ids = all(hasattr(x, "dtype") and x.dtype.kind in "iu" for x in arrays)
        if not (are_ids and len(shape) == 2 and arrays[1].shape == shape):
            raise UserError(
                "task=language_model needs rows of token ids, with the next ones as their labels, "
                f"and {source.origin} has other data. Use dataset=text."
            )
        if source.train.fingerprint:
            raise UserError(
                f"{source.origin} has a fingerprint, so its largest token is not looked for. "
                "State its vocabulary, which is the number of token ids."
            )
        return 1 + max(int(x[rows].max()) for x in arrays for rows in blocks(x))

    def losses(self, model: Model, batch: Batch) -> Entries:
        return {"loss": Weighted(-self.log_probabilities(model, batch), batch["labels"] >= 0)}

    def log_probabilities(self, model: Model, batch: Batch) -> jax.Array:
        """Returns the log-probability of each of a batch's labels, which may be packed."""
        tokens, labels = batch["inputs"], jnp.maximum(batch["labels"], 0)
        if "places" in batch:
            packed = Packed(batch["positions"], batch["ends"])
            return model(tokens, packed=packed, targets=Targets(labels, batch["places"]))
        if can_pack(model):
            return model(tokens, targets=Targets(labels))
        return -optax.softmax_cross_entropy_with_integer_labels(self._logits(model, tokens), labels)

    def scores(self, evaluation: Evaluation) -> dict[str, float]:
        return {"perplexity": math.exp(min(evaluation.means["loss"], _LARGEST_EXPONENT))}

    def baseline(self, train: Split, split: Split) -> dict[str, float]:
        """Scores guessing each token by its frequency in the training split."""
        seen, scored = (np.concatenate([*self._sampled_labels(x)]) for x in (train, split))
        counts = np.bincount(seen, minlength=self.vocabulary) + 1
        loss = -np.log(counts[scored] / counts.sum()).mean()
        return {"loss": loss, "perplexity": math.exp(loss)}

    def preview(self, run: Artifacts, step: int, split: Split, model: BoundModel) -> None:
        if not (self.tokenizer and self.sample_tokens):
            return
        prompt, count = self._prompt or _default_prompt(split), self.sample_tokens
        decoder = decoder_of(model, self.window, len(prompt) + count)
        sampling = Sampling.of(self.tokenizer)
        tokens = generate_tokens(decoder, self.tokenizer, prompt, count, sampling)
        text = "".join(as_text(self.tokenizer, prompt, tokens))
        run.text(f"samples/step_{step:07}.txt", self.tokenizer.decode(prompt) + text)

    def predict(self, model: Model, inputs: jax.Array) -> dict[str, jax.Array]:
        return {"logits": self._logits(model, inputs)}

    def _logits(self, model: Model, tokens: jax.Array) -> jax.Array:
        """Returns the model's logits [batch, length, vocabulary], and refuses any other shape."""
        logits = model(tokens)
        shape: tuple[int, ...] = getattr(logits, "shape", ())
        if shape[:-1] != tokens.shape or shape[-1] < self.vocabulary:
            raise UserError(
                f"The model gives {shape_text(shape) or 'no array'} for {shape_text(tokens.shape)} "
                f"tokens. It must give {self.vocabulary:,} logits for each. Use model=gpt."
            )
        return logits

    def _sampled_labels(self, split: Split) -> Iterator[np.ndarray]:
        """Yields the labels that count, from evenly spaced examples of the split."""
        stride = math.ceil(len(split) * self.window / _BASELINE_TOKENS)
        for rows in blocks(split.examples.labels, split.rows[::stride]):
            labels = split.examples.labels[rows]
            yield labels[labels >= 0]


def can_pack(model: object) -> bool:
    """Returns whether a model's call takes `packed` and `targets`, as that of `Gpt` does."""
    return callable(model) and {"packed", "targets"} <= parameters_of(model).keys()


def _default_prompt(split: Split) -> list[int]:
    """Returns the prompt of the split's first example, or else that example's first few tokens."""
    batch = split.take(np.array([0]))
    inputs, labels = (batch[x].reshape(batch[x].shape[1], -1)[:, 0] for x in ("inputs", "labels"))
    is_scored = labels >= 0
    prompt_length = int(is_scored.argmax()) + 1  # up to the first token whose label counts
    length = prompt_length if prompt_length > 1 else min(_OPENING_TOKENS, is_scored.sum())
    return inputs[:length].tolist()
