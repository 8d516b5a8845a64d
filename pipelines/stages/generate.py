"""`pipeline=generate`, which continues a prompt or a file of them with a language model."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from annotated_types import Le

from ropeway.conf.schema import Experiment
from ropeway.devices.target import Target, require_precision
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines.data.fields.chat import without_reasoning
from ropeway.pipelines.data.fields.sampling import (
    Decoder,
    Prompting,
    Sampling,
    as_text,
    generate_together,
    generate_tokens,
)
from ropeway.pipelines.data.fields.tokenizer import TextError
from ropeway.pipelines.data.readers.texts.prompts import Prompt, read_prompts
from ropeway.pipelines.data.readers.texts.sequences import Encoder
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.stages.loading import open_pretrained, open_trained
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tasks.decoding import capacity_for, context_of, decoder_of
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training.stepwise import StepwiseModel
from ropeway.ranges import Count, Natural, NonNegative, Positive

_TEXT, _ROWS = "generated.txt", "generated.jsonl"
_SHOWN_ROWS, _SHOWN_CHARACTERS = 10, 40


class Generate:
    """The stage that prints a model's text as it is generated, or answers a file of prompts."""

    outputs: ClassVar = {"text": _TEXT}
    reads_dataset = False

    def __init__(
        self,
        *,
        prompt: str,
        tokens: Annotated[Count, Le(2**20)],
        temperature: NonNegative | None,
        top_k: Natural | None,
        top_p: Annotated[Positive, Le(1)] | None,
        chat: bool | None,
        input: Path | None,
        from_run: str | None,
        experiment: Experiment,
        target: Target,
        store: Store,
        cache: Cache,
        repetition_penalty: Positive | None = None,
        system: str | None = None,
        batch_size: Annotated[Count, Le(4096)] = 16,
    ) -> None:
        require_precision(target, experiment.train.precision)
        if target.info.replicas > 1:
            raise UserError("pipeline=generate runs on one device. Use parallel=single.")
        if input and prompt:
            raise UserError("pipeline.prompt and input both give prompts. Remove one.")
        if system and chat is False:
            raise UserError("pipeline.system needs a chat. Remove pipeline.chat=false.")
        self._tags: dict[str, str] = {}
        if from_run:
            trained = open_trained(store, cache, from_run)
        elif pretrained := open_pretrained(experiment.model, store, cache):
            trained, self._tags = pretrained.as_language_model(experiment.model), pretrained.tags
        else:
            raise UserError(
                "pipeline=generate needs a language model. Add from_run=RUN, or model=gpt "
                "model.pretrained=HuggingFaceTB/SmolLM2-135M."
            )
        if not (language := trained.blueprint.schema.language):
            raise UserError(
                f"{trained.origin} was not trained on text. Give a language model's run."
            )
        self.network, self.weights = trained.built(experiment.train.precision)
        self.tokenizer, self.window, self.count = language.tokenizer, language.length, tokens
        self._seen, self._input, self._rewrite = trained.seen, input, target.info.jit_rewrite
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        self.sampling = Sampling.of(
            self.tokenizer, **given, repetition_penalty=repetition_penalty, seed=experiment.seed
        )
        context = context_of(self.network.structure, self.window)
        self._prompting = Prompting(self.tokenizer, context, chat, system)
        self.prompts = [Prompt("pipeline.prompt", prompt)]
        if input:
            ignored = experiment.dataset.options.get("ignore_columns") or ()
            ignored = (ignored,) if isinstance(ignored, str) else tuple(ignored)
            self.prompts = read_prompts(input, bool(self.tokenizer.chat_template), ignored)
        self.ids = list(map(self._encoded, self.prompts))
        self._rows, longest = min(batch_size, len(self.ids)), max(map(len, self.ids))
        self._stepwise = None
        if "jit" not in target.info.capabilities:
            capacity = capacity_for(self.network.structure, self.window, longest + tokens)
            self._stepwise = StepwiseModel(target, self.network, capacity, self._rows)
        sizes = f"{len(self.ids):,} in {input}, the longest with " * bool(input)
        self.plan = {
            "weights": f"{trained.origin}; {self.network.parameter_count:,} parameters",
            "prompt": f"{sizes}{longest:,} of at most {context:,} tokens{self._template_note()}",
            "sampling": self._sampling_text(),
        }

    def run(self, run: Run) -> dict[str, float]:
        run.tags(self._tags)
        try:
            results = self._answer_all(run) if self._input else self._stream(run)
        except TextError as error:
            raise RunFailed(f"The model {error}. Use train.precision=fp32.") from None
        run.metrics(results)
        return results

    def _encoded(self, prompt: Prompt) -> list[int]:
        try:
            return self._prompting.ids(prompt.given, prompt.options)
        except TextError as error:
            raise UserError(f"{prompt.place} {error}. Change it.") from None

    def _template_note(self) -> str:
        if not isinstance(self.prompts[0].given, str):
            return ", in the chat template"
        if self._prompting.is_chat:
            return ", as a user's message in the chat template"
        hint = "; pipeline.chat=true puts it into the chat template"
        return hint if self.tokenizer.chat_template else ""

    def _sampling_text(self) -> str:
        settings = {name: x for name, x in vars(self.sampling).items() if x is not None}
        phrases = [f"{name} {x}" for name, x in settings.items()]
        if not self.sampling.temperature:
            phrases = ["greedy", *(x for x in phrases if x.startswith("repetition"))]
        return f"{', '.join(phrases)}, up to {self.count:,} tokens"

    def _decoder(self) -> Callable[[int], Decoder]:
        """Returns the function that gives a decoder for prompts of up to some length."""
        if self._stepwise:
            stepwise = self._stepwise.decoder(self.weights)
            return lambda _: stepwise
        model = self.network.bound(self.weights, self._rewrite)
        return lambda longest: decoder_of(model, self.window, longest + self.count, self._rows)

    def _stream(self, run: Run) -> dict[str, float]:
        (ids,), times = self.ids, []

        def timed(token: int) -> int:
            times.append(time.perf_counter())
            return token

        decoder = self._decoder()(len(ids))
        tokens = generate_tokens(decoder, self.tokenizer, ids, self.count, self.sampling)
        text = "" if self._prompting.is_chat else str(self.prompts[0].given)
        terminal.write(f"\n{text}")
        try:
            for piece in as_text(self.tokenizer, ids, map(timed, tokens)):
                text += piece
                terminal.write(piece)
        finally:  # the text so far is logged even after an interrupt
            terminal.say()
            run.text(_TEXT, text)
        results: dict[str, float] = {"generate/tokens": len(times)}
        if len(times) > 1:  # timed from the first token, to leave out reading the prompt
            results["generate/tokens_per_second"] = (len(times) - 1) / (times[-1] - times[0])
        return results

    def _answer_all(self, run: Run) -> dict[str, float]:
        """Answers the prompts in batches of similar length, and logs them in the file's order."""
        order, decoder = np.argsort([*map(len, self.ids)], kind="stable"), self._decoder()
        answers: dict[int, list[int]] = {}
        started = time.perf_counter()
        try:
            for start in range(0, len(order), self._rows):
                batch = order[start : start + self._rows].tolist()
                prompts, found = [self.ids[x] for x in batch], {x: list[int]() for x in batch}
                arguments = self.tokenizer, prompts, self.count, self.sampling
                for row, token in generate_together(decoder(len(prompts[-1])), *arguments):
                    found[batch[row]].append(token)
                answers |= found
                terminal.say(f"Answered {len(answers):,} of {len(order):,}.")
        finally:  # the answers so far are logged even after an interrupt
            rows = [self._row(index, answers[index]) for index in sorted(answers)]
            with run.artifact(_ROWS) as file:
                lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                file.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
            run.text(_TEXT, "".join(f"{row['generated']}\n\n" for row in rows))
        count = sum(map(len, answers.values()))
        speed = count / (time.perf_counter() - started)
        _show(rows, file)
        return {"generate/tokens": count, "generate/tokens_per_second": speed} | self._scores(rows)

    def _row(self, index: int, tokens: list[int]) -> dict[str, Any]:
        prompt, text = (
            self.prompts[index],
            "".join(as_text(self.tokenizer, self.ids[index], tokens)),
        )
        row = {"row": index + 1, "prompt": prompt.given, "generated": text}
        row["stopped"] = len(tokens) < self.count
        if prompt.answer is None:
            return row
        expected = without_reasoning(prompt.answer)
        for token in map(self.tokenizer.decode, zip(self.tokenizer.end_ids)):
            expected = expected.removesuffix(token).rstrip()
        return row | {"expected": prompt.answer, "match": without_reasoning(text) == expected}

    def _scores(self, rows: list[dict[str, Any]]) -> dict[str, float]:
        """Returns how many answers end by themselves, and how many are the file's."""
        scores = {"generate/stopped": float(np.mean([row["stopped"] for row in rows]))}
        if not (scored := [row for row in rows if "match" in row]):
            return scores
        matches = np.array([row["match"] for row in scored])
        scores["generate/exact_match"] = float(matches.mean())
        if (are_seen := np.array([self._was_learnt(row["row"] - 1) for row in scored])).any():
            terminal.warn(
                f"The model has trained on {are_seen.sum():,} of these {len(scored):,} answers, "
                "which flatters the exact match."
            )
            if not are_seen.all():
                scores["generate/exact_match_unseen"] = float(matches[~are_seen].mean())
        return scores

    def _was_learnt(self, index: int) -> bool:
        if not (self._seen and (document := self.prompts[index].document)):
            return False
        if document.messages:
            messages, chat = self._prompting.completed(document.messages, document.options)
            document = replace(document, messages=messages, options=chat.options)
        try:
            *_, pieces = Encoder(self.tokenizer, None).sequences(document)
        except TextError:
            return False
        return self._seen.has_text([max(x, ~x) for piece in pieces for x in piece], self.window)


def _show(rows: list[dict[str, Any]], file: Path) -> None:
    def cell(value: Any) -> str:
        text = " ".join(str(value[-1]["content"] if isinstance(value, list) else value).split())
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 1]}…"

    columns = [name for name in ("prompt", "generated", "expected") if name in rows[0]]
    terminal.say()
    terminal.show_table(
        columns, [[cell(x.get(k, "")) for k in columns] for x in rows[:_SHOWN_ROWS]]
    )
    terminal.say(f"All {len(rows):,} are in {file}")
