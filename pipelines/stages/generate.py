"""`pipeline=generate`, which continues a prompt with a language model."""

import time
from typing import Annotated, ClassVar

from annotated_types import Le

from ropeway.conf.schema import Experiment
from ropeway.devices.target import Target, require_precision
from ropeway.errors import RunFailed, UserError
from ropeway.pipelines import terminal
from ropeway.pipelines.cache import Cache
from ropeway.pipelines.data.fields.sampling import (
    Decoder,
    Sampling,
    as_text,
    generate_tokens,
    prompt_ids,
)
from ropeway.pipelines.data.fields.tokenizer import TextError
from ropeway.pipelines.stages.loading import open_pretrained, open_trained
from ropeway.pipelines.tasks.decoding import capacity_for, context_of, decoder_of
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training.stepwise import StepwiseModel
from ropeway.ranges import Count, NonNegative, Positive

_FILE = "generated.txt"


class Generate:
    """The stage that prints a model's text as it is generated, and logs it."""

    outputs: ClassVar = {"text": _FILE}
    reads_dataset = False

    def __init__(
        self,
        *,
        prompt: str,
        tokens: Annotated[Count, Le(2**20)],
        temperature: NonNegative,
        top_k: Count | None,
        top_p: Annotated[Positive, Le(1)] | None,
        chat: bool | None,
        from_run: str | None,
        experiment: Experiment,
        target: Target,
        store: Store,
        cache: Cache,
    ) -> None:
        require_precision(target, experiment.train.precision)
        if target.info.replicas > 1:
            raise UserError("pipeline=generate runs on one device. Use parallel=single.")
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
        schema, origin = trained.blueprint.schema, trained.origin
        if not (language := schema.language):
            raise UserError(f"{origin} was not trained on text. Give a language model's run.")
        self.network, self.weights = trained.built(experiment.train.precision)
        self.tokenizer, self.window = language.tokenizer, language.length
        self.count, self.sampling = tokens, Sampling(temperature, top_k, top_p, experiment.seed)
        context = context_of(self.network.structure, self.window)
        try:
            self.prompt = prompt_ids(self.tokenizer, prompt, context, chat)
        except TextError as error:
            raise UserError(f"pipeline.prompt {error}. Change it.") from None
        self._stepwise = None
        if "jit" not in target.info.capabilities:
            capacity = capacity_for(self.network.structure, self.window, len(self.prompt) + tokens)
            self._stepwise = StepwiseModel(target, self.network, capacity)
        is_chat = self.tokenizer.is_for_chat if chat is None else chat
        self.opening = "" if is_chat else prompt
        self.plan = {
            "weights": f"{origin}; {self.network.parameter_count:,} parameters",
            "prompt": f"{len(self.prompt):,} of at most {context:,} tokens"
            + self._template_note(is_chat),
            "sampling": self._sampling_text(),
        }

    def _template_note(self, is_chat: bool) -> str:
        if is_chat:
            return ", as a user's message in the chat template"
        hint = "; pipeline.chat=true puts it into the chat template"
        return hint if self.tokenizer.chat_template else ""

    def _sampling_text(self) -> str:
        if not self.sampling.temperature:
            return f"greedy, up to {self.count:,} tokens"
        settings = [f"{name} {x}" for name, x in vars(self.sampling).items() if x is not None]
        return f"{', '.join(settings)}, up to {self.count:,} tokens"

    def _decoder(self) -> Decoder:
        if self._stepwise:
            return self._stepwise.decoder(self.weights)
        model = self.network.bound(self.weights)
        return decoder_of(model, self.window, len(self.prompt) + self.count)

    def run(self, run: Run) -> dict[str, float]:
        run.tags(self._tags)
        decoder, times = self._decoder(), []

        def timed(token: int) -> int:
            times.append(time.perf_counter())
            return token

        tokens = generate_tokens(decoder, self.tokenizer, self.prompt, self.count, self.sampling)
        text = self.opening
        terminal.write(f"\n{text}")
        try:
            for piece in as_text(self.tokenizer, self.prompt, map(timed, tokens)):
                text += piece
                terminal.write(piece)
        except TextError as error:
            raise RunFailed(f"The model {error}. Use train.precision=fp32.") from None
        finally:  # the text so far is logged even after an interrupt
            terminal.say()
            run.text(_FILE, text)
        results: dict[str, float] = {"generate/tokens": len(times)}
        if len(times) > 1:  # timed from the first token, to leave out reading the prompt
            results["generate/tokens_per_second"] = (len(times) - 1) / (times[-1] - times[0])
        run.metrics(results)
        return results
