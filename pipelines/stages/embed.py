"""`pipeline=embed`, which writes the vector that a model's head is given for each example."""

from pathlib import Path
from typing import Annotated, ClassVar

import pyarrow as pa
from pyarrow import parquet

from ropeway.conf.schema import Experiment, OneOrMore
from ropeway.devices.target import Target, require_precision
from ropeway.errors import UserError
from ropeway.pipelines.assembly.batching import trimming_for
from ropeway.pipelines.data.fields.layout import unique_names
from ropeway.pipelines.data.loading import report_unreadable
from ropeway.pipelines.data.unlabelled import read_unlabelled
from ropeway.pipelines.reports import terminal
from ropeway.pipelines.stages.loading import open_model
from ropeway.pipelines.stages.output_files import Output
from ropeway.pipelines.system.cache import Cache
from ropeway.pipelines.tracking.run import Run
from ropeway.pipelines.tracking.store import Store
from ropeway.pipelines.training.evaluation import Predictor
from ropeway.pipelines.training.vectors import EMBEDDING

_FILE = "embeddings.parquet"


class Embed:
    """The stage that writes a Parquet file with each example's ids and its vector."""

    outputs: ClassVar = {"embeddings": _FILE}
    reads_dataset = False  # it uses the dataset's settings only to read the input files

    def __init__(
        self,
        *,
        output: str | None,
        overwrite: bool,
        columns: Annotated[tuple[str, ...] | None, OneOrMore],
        input: Path | None,
        from_run: str | None,
        experiment: Experiment,
        target: Target,
        store: Store,
        cache: Cache,
    ) -> None:
        if input is None or not (source := from_run or experiment.model.source):
            raise UserError(
                "pipeline=embed needs input=PATH, and from_run=RUN or model.pretrained=NAME."
            )
        if output and Path(output).suffix.lower() not in ("", ".parquet", ".pq"):
            raise UserError(f"pipeline.output={output} will be Parquet. Name it .parquet.")
        train, dataset = experiment.train, experiment.dataset
        require_precision(target, train.precision)
        trained = open_model(source, store, cache, None if from_run else experiment.model)
        (network, self.weights), schema = trained.built(train.precision), trained.blueprint.schema
        task = trained.blueprint.make_embedding(network)
        self._read = read = read_unlabelled(input, schema, dataset.options, columns)
        report_unreadable(read.unreadable, skip=dataset.skip_unreadable and len(read.split) > 0)
        given = task, target, network, read.split, train.microbatch_size
        self.predictor = Predictor(
            *given, trimming=trimming_for(read.split, trained.blueprint, network)
        )
        inputs = [input, *map(Path, read.split.examples.names or ())]
        self.output = Output(output, overwrite, inputs, _FILE) if output else None
        if self.output:
            self.output.check(())
        self.plan = {"input": f"{len(read.split):,} examples in {input}", "weights": trained.origin}
        self.plan |= {"reading": " ".join(read.notes)} if read.notes else {}

    def run(self, run: Run) -> dict[str, float]:
        read = self._read
        chunks = [x[EMBEDDING] for x in self.predictor.stream(self.weights, read.split)]
        width = chunks[0].shape[1]
        vectors = pa.chunked_array(
            pa.FixedSizeListArray.from_arrays(x.ravel(), width) for x in chunks
        )
        names = unique_names([*read.places, EMBEDDING, *read.ids])
        table = pa.table([*read.places.values(), vectors, *read.ids.values()], names)
        with run.artifact(_FILE) as file:
            parquet.write_table(table, file)
        if self.output:
            run.tags({"reusable": "false"})  # the copy may be changed or deleted later
            file = self.output.write(file, file.with_suffix(""))
        terminal.say(f"\n{len(table):,} vectors of {width:,} values are in {file}")
        for warning in read.warnings:
            terminal.warn(warning)
        run.metrics({"embed/examples": len(table)})
        return {}
