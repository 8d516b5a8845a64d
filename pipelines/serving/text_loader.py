"""The loader that MLflow calls for a language model, which answers prompts and chats."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from ..data.fields.field import from_json
from ..data.fields.messages import CHAT_FIELDS, as_messages, as_options
from ..data.fields.sampling import Decoder, Prompting, Sampling, as_text, generate_tokens
from ..data.fields.tokenizer import TextError
from .loader import BadInput, read_program, read_weights


class TextModel:
    """The exported decoding step with its weights and its tokenizer, on the CPU."""

    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "model.json").read_text(encoding="utf-8"))
        weights = read_weights(folder, program := read_program(folder))
        (_, _, cache), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
        extend = jax.jit(program.call, donate_argnums=2)
        self._parameters = facts["parameters"]  # name -> (default, lowest, highest)
        self._tokenizer = from_json(facts["schema"]).language.tokenizer
        self._decoder = Decoder(
            facts["context"],
            lambda: [np.zeros(x.shape, x.dtype) for x in cache],
            lambda tokens, cache: extend(weights, tokens, cache),
        )
        self._prompting = Prompting(self._tokenizer, facts["context"])

    def predict(self, model_input: pd.DataFrame, params: dict[str, object] | None = None) -> object:
        """Returns the text that follows each prompt, or for `messages` a chat completion."""
        values = self._settings(params or {}, model_input)
        counts = [values.pop(name) for name in ("max_completion_tokens", "max_tokens", "tokens")]
        count, choices = next(filter(None, counts)), values.pop("n")
        sampling = Sampling(**values)
        try:
            if "messages" in model_input:  # MLflow gives a table
                requests = model_input.filter(CHAT_FIELDS).to_dict("records")
                answers = [self._completion(x, count, sampling, choices) for x in requests]
                return answers[0] if len(answers) == 1 else answers
            if "prompt" in model_input:
                texts = model_input["prompt"].explode()
            else:
                texts = model_input.get(0, [None])
            if not all(isinstance(text, str) for text in texts):
                raise BadInput.invalid_parameter_value(
                    "Send a list of texts, a table with the column prompt, or messages."
                )
            prompts = list(map(self._prompting.ids, texts))
            return [self._continued(ids, count, sampling)[0] for ids in prompts]
        except TextError as error:
            raise BadInput.invalid_parameter_value(f"A prompt {error}.") from None

    def _settings(self, params: dict[str, object], table: pd.DataFrame) -> dict[str, Any]:
        """Returns each parameter's value. A chat request may hold it beside its messages."""
        given = params | {name: table[name].iloc[0] for name in self._parameters if name in table}
        values = {}
        for name, (usual, lowest, highest) in self._parameters.items():
            value = usual if given.get(name) is None else given[name]
            if not (isinstance(value, Real) and lowest <= value <= highest):
                raise BadInput.invalid_parameter_value(
                    f"The parameter {name} must be from {lowest:g} to {highest:g}."
                )
            values[name] = type(usual)(value)
        return values

    def _completion(
        self, request: dict[str, Any], count: int, sampling: Sampling, choices: int
    ) -> dict[str, object]:
        request = {k: x for k, x in request.items() if isinstance(x, str | list | dict)}
        ids = self._prompting.ids(as_messages(request.get("messages")), as_options(request))
        stops = [stop] if isinstance(stop := request.get("stop", []), str) else [*map(str, stop)]
        seeds = (replace(sampling, seed=(sampling.seed + n) % 2**32) for n in range(choices))
        answers = [self._continued(ids, count, each, stops) for each in seeds]
        used = sum(size for _, size, _ in answers)
        return {
            "object": "chat.completion",
            "created": int(time.time()),
            "choices": [
                {
                    "index": n,
                    "message": {"role": "assistant", "content": text},
                    "finish_reason": why,
                }
                for n, (text, _, why) in enumerate(answers)
            ],
            "usage": {
                "prompt_tokens": len(ids),
                "completion_tokens": used,
                "total_tokens": len(ids) + used,
            },
        }

    def _continued(
        self, ids: list[int], count: int, sampling: Sampling, stops: Sequence[str] = ()
    ) -> tuple[str, int, str]:
        """Returns the text after a prompt, its number of tokens, and why it ends."""
        text, made = "", 0

        def tokens() -> Iterator[int]:
            nonlocal made
            for token in generate_tokens(self._decoder, self._tokenizer, ids, count, sampling):
                made += 1
                yield token

        for piece in as_text(self._tokenizer, ids, tokens()):
            text += piece
            if found := [text.index(stop) for stop in stops if stop and stop in text]:
                return text[: min(found)], made, "stop"
        return text, made, "length" if made == count else "stop"


def _load_pyfunc(path: str) -> TextModel:
    return TextModel(Path(path))
