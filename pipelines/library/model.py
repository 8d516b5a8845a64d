"""A trained model in the user's own process."""

import importlib
import os
import re
import sys
import tempfile
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
import psutil
from flax import nnx

from ropeway.conf.composer import Composer
from ropeway.conf.overrides import key_of, quoted, with_text_quoted
from ropeway.conf.paths import anchored_weights, kind_of_source
from ropeway.devices.choose import choose
from ropeway.devices.target import Target, require_precision
from ropeway.errors import UserError
from ropeway.pipelines.assembly.batching import trimming_for
from ropeway.pipelines.data.fields.messages import Messages, as_messages, as_options
from ropeway.pipelines.data.fields.sampling import Prompting, Sampling, as_text, generate_tokens
from ropeway.pipelines.data.fields.tokenizer import TextError
from ropeway.pipelines.data.loading import report_unreadable
from ropeway.pipelines.data.readers import npz
from ropeway.pipelines.data.splits import Split
from ropeway.pipelines.data.unlabelled import Unlabelled, from_memory, read_unlabelled
from ropeway.pipelines.launch.from_run import JobMaker
from ropeway.pipelines.stages.loading import open_model
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tasks.decoding import context_of, decoder_of
from ropeway.pipelines.tasks.task import Predictions, Task
from ropeway.pipelines.tracking.provenance import code
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.training.evaluation import Predictor
from ropeway.pipelines.training.vectors import EMBEDDING

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_TABLE_FILE = re.compile(r"(?i)\S*\.(csv|tsv|txt|parquet|pq|xls.?|ods|gz|zip)")


class TrainedModel:
    """A run's kept weights with its preprocessing and its task, as `ropeway.load` gives them.

    Attributes:
        run_id: MLflow's id of the run, which is empty for a published model.
        name: The run's name.
        class_names: The classes in the order of the model's outputs, if it has any.

    Example:
        >>> trained = ropeway.load(result)
        >>> trained.model(trained.preprocess(np.zeros((2, 8, 8)))).shape
        (2, 10)
    """

    def __init__(self, run: str, overrides: Sequence[str] = ()) -> None:
        if not {"", str(Path.cwd())} & {*sys.path}:  # so that `_target_` finds the user's modules
            sys.path.insert(0, str(Path.cwd()))
        lines = [with_text_quoted(line, sweeping=False) for line in overrides]
        for key in map(key_of, lines):
            if (
                key.split(".")[0] in ("pipeline", "input", "from_run")
                and key != "pipeline.threshold"
            ):
                raise UserError(f"{key} does not apply to a loaded model. Remove it.")
        source, self._overrides = anchored_weights(run), tuple(overrides)
        is_a_run = kind_of_source(source) == "run"
        given = [f"from_run={quoted(run)}"] if is_a_run else []
        self._job = JobMaker(Composer())(["pipeline=predict", *given, *lines])
        self._config = config = self._job.config
        store, self.run_id, self.name = Store(config.tracking), config.from_run or "", run
        if is_a_run:
            _use_the_code_on_disk(stored := store.find(source := self.run_id))
            self.name = stored.name
        self._target = self._opened()  # before JAX is used, as that fixes its devices
        trained = open_model(source, store, Cache(), config.model)
        self.class_names, self._has_head = trained.blueprint.schema.class_names, trained.has_head
        self._blueprint = trained.blueprint.with_threshold(
            config.pipeline.stage.options["threshold"]
        )
        self._network, self._weights = trained.built(config.train.precision)
        self._schema = self._blueprint.schema
        self._predictors: dict[tuple[int, str], Predictor] = {}  # also by the inputs' types

    def __reduce__(self) -> tuple[object, ...]:
        # Another process, as with scikit-learn's `n_jobs`, loads the model again.
        return TrainedModel, (self.run_id or self.name, self._overrides)

    def __repr__(self) -> str:
        run = f" ({self.run_id[:8]})" * bool(self.run_id)
        return f"<ropeway.TrainedModel of {self.name}{run}>"

    @cached_property
    def model(self) -> nnx.Module:
        """A copy of the NNX module in evaluation mode. It takes what `preprocess` gives."""
        return self._network.module(self._weights)

    @property
    def estimator(self) -> "BaseEstimator":
        """The model as a fitted estimator, for scikit-learn's scorers and inspection tools."""
        from ropeway.pipelines.library.estimator import estimator_of

        return estimator_of(self)

    def preprocess(self, examples: object) -> Any:
        """Returns the examples as the NNX module takes them: encoded, resized and standardised."""
        split = self._read(examples).split
        inputs = split.take(np.arange(len(split)))["inputs"]
        return self._network.preprocessed(jax.tree.map(jax.numpy.asarray, inputs))

    def predict(self, examples: Any, **sampling: Any) -> Any:
        """Predicts for new examples, as they were before any preprocessing.

        Args:
            examples: A path that `pipeline=predict` takes, a DataFrame, an array, a dict of arrays,
                or a list of image files or texts. For a language model, a prompt or a list of
                prompts, each a text or a list of messages.
            **sampling: For a prompt, the arguments of `generate`.

        Returns:
            For classes, amounts and labels, a DataFrame with the columns of `predictions.csv`.
            For masks, the class index of each pixel. For a prompt, the text that follows it.
            For another task, what its `predict` gives, which by default is the model's output.
        """
        if self._schema.language and isinstance(examples, pd.Series):
            examples = examples.tolist()
        if self._is_prompt(examples):
            return self.generate(examples, **sampling)
        if isinstance(examples, list | tuple) and examples and all(map(self._is_prompt, examples)):
            return [self.generate(prompt, **sampling) for prompt in examples]
        if sampling:
            raise UserError(f"{next(iter(sampling))} is only for a language model's prompt.")
        read = self._read(examples)
        predictions, names = self._predicted(self._task, read.split), read.names
        if not self._task.served_columns():
            return self._task.decoded(predictions, names)
        with tempfile.TemporaryDirectory() as folder:
            own = self._task.tabulate(predictions, names, Path(folder))
        index = (
            examples.index[read.rows] if isinstance(examples, pd.DataFrame | pd.Series) else None
        )
        return _frame(read, own, index)

    def embed(self, examples: Any) -> pd.DataFrame:
        """Returns the vector that the model's head is given for each example.

        Args:
            examples: As for `predict`.

        Returns:
            A DataFrame with a column for each of the vector's values. Its index is that of a given
            DataFrame or Series, or else holds the files' names or a table's id columns.
        """
        read = self._read(examples)
        vectors = self._predicted(self._embedding, read.split)[EMBEDDING]
        if isinstance(examples, pd.DataFrame | pd.Series):
            return pd.DataFrame(vectors, examples.index[read.rows])
        ids = {"file": read.files} if read.files else read.ids
        keys = [pd.Index(values, name=name) for name, values in ids.items()]
        return pd.DataFrame(vectors).set_index(keys or pd.Index(read.rows))

    def generate(
        self,
        prompt: str | Messages | Mapping[str, Any],
        tokens: int = 200,
        chat: bool | None = None,
        *,
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **sampling: Any,
    ) -> str:
        """Returns the text with which a language model continues a prompt, or answers messages.

        It also takes `temperature`, `top_k`, `top_p`, `repetition_penalty` and `seed`. All are as
        in `pipeline=generate`. `tools` are given to the chat template.
        """
        if not (language := self._schema.language):
            raise UserError(f"{self.name} was not trained on text, so it cannot generate.")
        if "jit" not in self._target.info.capabilities:
            raise UserError(f"To generate on {self._target.info.name}, use pipeline=generate.")
        known = [x.name for x in fields(Sampling)]
        for name in sampling.keys() - known:
            raise UserError(f"generate takes no {name}. It takes tokens, {', '.join(known)}.")
        how = Sampling.of(language.tokenizer, **{"seed": self._config.seed} | sampling)
        if not (tokens > 0 and how.temperature >= 0 and (how.top_k or 0) >= 0):
            raise UserError("tokens must be above 0, and temperature and top_k at least 0.")
        if not 0 < (1 if how.top_p is None else how.top_p) <= 1:
            raise UserError("top_p must be above 0, and at most 1.")
        tokenizer, window = language.tokenizer, language.length
        try:
            prompting = Prompting(
                tokenizer, context_of(self._network.structure, window), chat, system
            )
            request = dict(prompt) if isinstance(prompt, Mapping) else {"messages": prompt}
            given = prompt if isinstance(prompt, str) else as_messages(request.get("messages"))
            ids = prompting.ids(given, as_options(request | ({"tools": [*tools]} if tools else {})))
        except TextError as error:
            raise UserError(f"The prompt {error}. Change it.") from None
        decoder = decoder_of(self._bound, window, len(ids) + tokens)
        return "".join(
            as_text(tokenizer, ids, generate_tokens(decoder, tokenizer, ids, tokens, how))
        )

    @cached_property
    def _task(self) -> Task:
        if not (self._has_head and (self.run_id or self._schema.label)):
            raise UserError(f"{self.name} has no labels of its own. Use embed, or tune it first.")
        return self._blueprint.make_task()

    @cached_property
    def _embedding(self) -> Task:
        return self._blueprint.make_embedding(self._network)

    @cached_property
    def _bound(self) -> Any:
        return self._network.bound(self._weights, self._target.info.jit_rewrite)

    def _opened(self) -> Target:
        config = self._config
        choice = choose(self._job.devices, config.parallel.devices, config.train.deterministic)
        weakref.finalize(self, choice.target.close)
        require_precision(choice.target, config.train.precision)
        for name, why in choice.passed_over.items():
            warnings.warn(f"On {choice.target.info.name}, not on {name}: {why}", stacklevel=4)
        return choice.target

    def _is_prompt(self, given: object) -> bool:
        if self._schema.language is None:
            return False
        if isinstance(given, list | tuple):
            return bool(given) and all(
                isinstance(x, Mapping) and "messages" not in x for x in given
            )
        if isinstance(given, Mapping):
            return "messages" in given
        return isinstance(given, str) and not given.lower().endswith(tuple(npz.SUFFIXES))

    def _read(self, examples: object) -> Unlabelled:
        dataset = self._config.dataset
        is_a_text = self._schema.text and isinstance(examples, str) and not _names_a_file(examples)
        if isinstance(examples, str | Path) and not is_a_text:
            path = Path(examples).expanduser().resolve()
            read = read_unlabelled(path, self._schema, dataset.options)
        else:
            read = from_memory(examples, self._schema)
        report_unreadable(read.unreadable, skip=dataset.skip_unreadable and len(read.split) > 0)
        for warning in read.warnings:
            warnings.warn(warning, stacklevel=3)
        return read

    def _predicted(self, task: Task, split: Split) -> Predictions:
        key = id(task), str(jax.tree.map(lambda x: x.dtype, split.take(np.zeros(1, int))))
        if key not in self._predictors:
            given = task, self._target, self._network, split, self._config.train.microbatch_size
            trimming = trimming_for(split, self._blueprint, self._network)
            self._predictors[key] = Predictor(*given, trimming=trimming)
        return self._predictors[key](self._weights, split)


def _names_a_file(text: str) -> bool:
    """Returns whether a string that might be a text to predict for is meant as a path."""
    is_there = bool(text.strip(" ./~")) and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111
    return is_there or bool(_TABLE_FILE.fullmatch(text))


def _use_the_code_on_disk(run: StoredRun) -> None:
    """Forgets the run's modules if their files have changed since this process started.

    A notebook keeps a module as it was first imported, while each run reads the file again.
    """
    names, started = code.users_modules(run.tags), psutil.Process().create_time()
    files = [Path(x) for name in names if (x := getattr(sys.modules.get(name), "__file__", None))]
    if any(not file.exists() or file.stat().st_mtime >= started for file in files):
        for name in names:
            sys.modules.pop(name, None)
    importlib.invalidate_caches()


def _frame(read: Unlabelled, own: Mapping[str, Any], index: pd.Index | None) -> pd.DataFrame:
    """Returns predictions as a DataFrame. An entry with several values gets a column for each."""
    tables = [pd.DataFrame({"file": read.files})] if read.files else []
    for name, given in own.items():
        table = pd.DataFrame(np.reshape(given, (len(given), -1)))
        tables.append(
            table.set_axis([name], axis=1) if table.shape[1] == 1 else table.add_prefix(f"{name}_")
        )
    frame = pd.concat([*tables, pd.DataFrame(read.ids)], axis=1)
    return frame if index is None else frame.set_axis(index)
