"""The loader that MLflow calls for a language model, which maps prompts to continuations."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..data.fields.field import from_json
from ..data.fields.sampling import (
    Decoder,
    Sampling,
    as_text,
    generate_tokens,
    prompt_ids,
)
from ..data.fields.tokenizer import TextError
from .loader import BadInput, read_program, read_weights


class TextModel:
    """The exported decoding step with its weights and its tokenizer, on the CPU."""

    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        program, weights = read_program(folder), read_weights(folder)
        (_, _, cache), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
        extend = jax.jit(program.call, donate_argnums=2)
        self._parameters = facts["parameters"]  # name -> (default, lowest, highest)
        self._tokenizer = from_json(facts["schema"]).language.tokenizer
        self._decoder = Decoder(
            facts["context"],
            lambda: [np.zeros(x.shape, x.dtype) for x in cache],
            lambda tokens, cache: extend(weights, tokens, cache),
        )

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Returns the generated text for each prompt, without the prompt itself."""
        values = {name: (params or {}).get(name, x[0]) for name, x in self._parameters.items()}
        for name, (_, lowest, highest) in self._parameters.items():
            if not lowest <= values[name] <= highest:
                raise BadInput.invalid_parameter_value(
                    f"The parameter {name} must be from {lowest:g} to {highest:g}."
                )
        count, tokenizer, decoder = values.pop("tokens"), self._tokenizer, self._decoder
        values["top_k"] = values["top_k"] or None
        sampling = Sampling(**values)
        texts = model_input.get("prompt", model_input.get(0, [None]))  # MLflow gives a table
        if not all(isinstance(text, str) for text in texts):
            raise BadInput.invalid_parameter_value(
                "Send a list of texts, or a table with the column prompt."
            )
        try:
            prompts = [prompt_ids(tokenizer, text, decoder.context, None) for text in texts]
            tokens = [generate_tokens(decoder, tokenizer, x, count, sampling) for x in prompts]
            return ["".join(as_text(tokenizer, *x)) for x in zip(prompts, tokens, strict=True)]
        except TextError as error:
            raise BadInput.invalid_parameter_value(f"A prompt {error}.") from None


def _load_pyfunc(path: str) -> TextModel:
    return TextModel(Path(path))
