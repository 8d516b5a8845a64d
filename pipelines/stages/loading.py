"""Opens the model that `from_run` or `model.pretrained` names, and assembles an experiment."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ropeway.conf.build import parameters
from ropeway.conf.composer import Composer
from ropeway.conf.nested import targets_in
from ropeway.conf.paths import kind_of_source
from ropeway.conf.schema import AVERAGE, INITIAL, TORCH, Experiment, ModelConfig
from ropeway.errors import UserError
from ropeway.models.pytorch.graph import Graph
from ropeway.pipelines.assembly.experiment import Assembly
from ropeway.pipelines.assembly.importing import GRAPH_FILE, GRAPH_TAG
from ropeway.pipelines.data.fields.schema import Schema
from ropeway.pipelines.stages.edits import require_same_evaluation, require_same_results
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tasks.task import Facts
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.tracking.stored import StoredRun
from ropeway.pipelines.tracking.trust import require_harmless
from ropeway.pipelines.trained import architecture, pretrained, weights_file
from ropeway.pipelines.trained.model import Trained
from ropeway.pipelines.trained.pretrained import Pretrained


def assemble(
    experiment: Experiment,
    store: Store,
    cache: Cache,
    from_run: str | None = None,
    resumes: StoredRun | None = None,
) -> Assembly:
    """Opens any weights that the experiment starts from, and reads its data."""
    trained = open_trained(store, cache, from_run) if from_run else None
    needs_start = not trained or INITIAL in experiment.teachers.values()
    graph = None
    if resumes and GRAPH_TAG in resumes.tags:
        graph = Graph.model_validate_json(store.text(resumes, GRAPH_FILE))
    given = open_pretrained(experiment.model, store, cache, graph) if needs_start else None
    taught_by = {
        name: _open_teacher(name, source, store, cache)
        for name, source in experiment.teachers.items()
        if source not in (INITIAL, AVERAGE)
    }
    trust = store.tracking.trust
    assembly = Assembly.load(
        experiment, trained, given, cache, taught_by, is_new="data" in trust, graph=graph
    )
    if from_run:
        require_same_teachers(assembly, store.find_weights(from_run))
    if from_run and "edits" not in trust:
        require_same_evaluation(assembly, store, store.find_weights(from_run))
    return assembly


def inherited_calibration(assembly: Assembly, store: Store, cache: Cache) -> Facts:
    """Returns what `train.calibration_from` calibrated, unless there is validation data."""
    source = assembly.experiment.train.calibration_from
    if source is None or assembly.data.val:
        return {}
    run, own = store.find_weights(source), assembly.blueprint
    earlier, weighting = open_trained(store, cache, run.id).blueprint, {"class_weights", "sampling"}
    settings = assembly.experiment.train.model_dump(mode="json", include=weighting)
    is_alike = all(store.config(run)["train"][key] == x for key, x in settings.items())
    if not is_alike or (earlier.task, earlier.schema.output_names) != (
        own.task,
        own.schema.output_names,
    ):
        raise UserError(
            f"This run would keep the calibration of {run}, which has another task, other labels "
            "or other class weights. Train with the new settings first, and refit that run."
        )
    # What was measured on the data is measured again. The rest was calibrated.
    return {name: x for name, x in earlier.facts.items() if name not in own.facts}


def require_same_teachers(assembly: Assembly, run: StoredRun) -> None:
    """Refuses a teacher whose weights have changed since a run was taught by it."""
    for name, source in assembly.experiment.teachers.items():
        tag, is_its_own = f"teachers.{name}.sha256", run.params.get(f"teachers.{name}") == source
        if is_its_own and source == INITIAL and run.params["seed"] != str(assembly.experiment.seed):
            raise UserError(f"Another seed would change teachers.{name}=initial. Leave it out.")
        if is_its_own and run.tags.get(tag) != assembly.teacher_tags.get(tag):
            raise UserError(
                f"The weights of teachers.{name}={source} have changed since they taught {run}. "
                "Put the original back, or start a new run."
            )


def _open_teacher(name: str, source: str, store: Store, cache: Cache) -> Trained:
    try:
        if not (trained := open_model(source, store, cache)).has_head:
            raise UserError(f"{source} is an encoder without a head. Tune it, and name that run.")
    except UserError as error:
        raise UserError(f"teachers.{name}: {error}".replace("model.pretrained=", "")) from error
    return trained


def open_model(
    source: str, store: Store, cache: Cache, wanted: ModelConfig | None = None
) -> Trained:
    """Returns the model that a run, a file or a name on the hub stands for, as it is.

    A published one gets the settings in `wanted`, if those are of its architecture.
    """

    def published() -> Trained:
        is_local = kind_of_source(source) == "file"
        path = Path(source) if is_local else pretrained.download(source, pretrained.option_for)
        if file := pretrained.file_of_ours(path, source):
            trained = weights_file.read(weights_file.beside(file), source)
            require_harmless(_settings(trained), source, store.tracking)
            require_same_results(trained, store, None, of_task=False)
            return trained
        given = pretrained.from_published(path, source, pretrained.option_for)
        model = Composer().job([f"model={pretrained.option_for(given.config)}"]).config.model
        model = wanted if wanted and wanted.target == model.target else model
        return given.as_trained(model.model_copy(update={"pretrained": source}))

    if kind_of_source(source) == "run":
        return open_trained(store, cache, source)
    return cache.get("weights", (source, "as it is", repr(wanted)), published)


def pretrained_schema(experiment: Experiment, store: Store, cache: Cache) -> Schema | None:
    """Returns a pretrained language model's schema, for a stage that reads text without it."""
    if not {"tokenizer", "trained_with"} <= parameters(experiment.dataset, "dataset").keys():
        return None
    given = open_pretrained(experiment.model, store, cache)
    return given.schema if given else None


def require_from_run(from_run: str | None) -> str:
    """Returns `from_run`, and refuses None, for a stage that needs stored weights."""
    if from_run is None:
        raise UserError("This pipeline needs weights. Add from_run=RUN, or from_run=latest.")
    return from_run


def open_trained(store: Store, cache: Cache, reference: str) -> Trained:
    """Returns a run's trained model, once it is sure that today's code gives the same results.

    The check computes with JAX, so open the device first.
    """
    run = store.find_weights(reference)

    def opened() -> Trained:
        trained = read_trained(store, run)
        if "edits" not in store.tracking.trust:
            require_same_results(trained, store, run)
        return trained

    return cache.get("weights", (run.id, run.tags["weights.sha256"]), opened)


def read_trained(store: Store, run: StoredRun) -> Trained:
    """Returns a run's trained model if its files are whole and its targets harmless.

    Its model's code may have changed. Use `open_trained` for a model that is going to be built.
    """
    trained = weights_file.read(partial(store.artifact, run), str(run), run.tags)
    if not store.started_here(run):
        require_harmless(_settings(trained), str(run), store.tracking)
    return trained


def open_pretrained(
    model: ModelConfig, store: Store, cache: Cache, graph: Graph | None = None
) -> Pretrained | None:
    """Returns the weights that `model.pretrained` names, or None if it is unset.

    With the `graph` of a run that began with them, the model's own code is not asked.
    """
    source = str(model.source)

    def accept(config: dict[str, Any]) -> object:
        return graph or architecture.resolve_settings(model, config)

    def from_ours(files: weights_file.Files, run: StoredRun | None) -> Pretrained:
        trained = weights_file.read(files, str(run or source), run.tags if run else None)
        # Whoever names another model has chosen to run the weights with other code.
        if trained.blueprint.model.target == model.target:
            named, chosen = targets_in(_settings(trained)), targets_in(model.model_dump())
            if not ({*named} <= {*chosen} or (run and store.started_here(run))):
                require_harmless(_settings(trained), trained.origin, store.tracking)
            if "edits" not in store.tracking.trust:
                require_same_results(trained, store, run, of_task=False)
        with files(weights_file.FILE_NAME) as file:
            return pretrained.from_trained(trained, file)

    def opened() -> Pretrained:
        if model.source_kind == "run":
            run = store.find_weights(source)
            return from_ours(partial(store.artifact, run), run)
        try:
            is_on_the_hub = model.source_kind == "hub"
            path = pretrained.download(source, accept) if is_on_the_hub else Path(source)
        except UserError as error:
            raise UserError(f"{error} model.pretrained=false starts from scratch.") from error
        if file := pretrained.file_of_ours(path, source):
            found = from_ours(weights_file.beside(file), None)
        else:
            found = pretrained.from_published(
                path, source, accept, classifies=model.target == TORCH
            )
        return replace(found, revision=path.name) if is_on_the_hub else found

    return cache.get("weights", (source, model.target), opened) if model.source else None


def _settings(trained: Trained) -> dict[str, object]:
    blueprint = trained.blueprint
    model = {} if blueprint.graph else blueprint.model.model_dump()  # a graph runs no code
    return {"model": model, "task": blueprint.task.model_dump()}
