"""How a model's data is encoded, so that any other data can be read in the same way."""

from dataclasses import dataclass

from ropeway.conf.schema import DatasetConfig
from ropeway.errors import UserError
from ropeway.pipelines.data.preprocessing import Inputs
from ropeway.pipelines.data.source import fields_of, map_fields
from ropeway.pipelines.data.splits import Dataset, shapes_text
from ropeway.pipelines.data.tables.encoding import Encoding
from ropeway.pipelines.data.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Schema:
    """The encodings of a model's inputs and labels, as they were fitted to its training data."""

    preprocessing: Inputs
    class_names: tuple[str, ...] = ()
    label_names: tuple[str, ...] = ()
    table: Encoding | None = None  # how a table's columns become the stored inputs
    tokenizer: Tokenizer | None = None

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.class_names or self.label_names

    @property
    def levels(self) -> tuple[float, float] | None:
        """The values of black and white in images of floats."""
        return None if isinstance(self.preprocessing, dict) else self.preprocessing.levels

    def dataset_settings(self, dataset: DatasetConfig) -> DatasetConfig:
        """Returns the dataset's settings, changed to read files as the training data was read."""
        if isinstance(like := self.preprocessing, dict):
            return dataset
        dataset = dataset.model_copy(update={"input_kind": like.kind})
        if self.tokenizer and dataset.options.get("context", 0) is None:
            return dataset.model_copy(update={"context": like.stored_shape[0]})
        if len(like.stored_shape) != 3 or "fit" not in dataset.options:
            return dataset
        height, width, channels = like.stored_shape
        return dataset.model_copy(
            update={"image_size": (height, width), "channels": channels, "fit": like.fit}
        )

    def check(self, data: Dataset) -> None:
        """Refuses data that the model would misread."""
        source, first = data.source, next(iter(fields_of(self.preprocessing).values()))
        shapes = map_fields(lambda x: x.stored_shape, self.preprocessing)
        require_same("kind of inputs", _kind_of_inputs(source.table), _kind_of_inputs(self.table))
        require_same("example shape", shapes_text(data.example_shape), shapes_text(shapes))
        require_same("largest stored value", f"{source.max_value:g}", f"{first.max_value:g}")
        require_same("class list", source.class_names, self.class_names)
        if source.columns and first.columns and not (source.table and self.table):
            require_same("column order", source.columns, first.columns)
        if source.label_names and self.label_names:
            require_same("list of labels", source.label_names, self.label_names)


def require_same(what: str, found: object, wanted: object) -> None:
    """Refuses a dataset in which something is not what a model was trained with."""
    if found != wanted:
        raise UserError(
            f"The dataset's {what} is {str(found)[:120]}, and from_run was trained with "
            f"{str(wanted)[:120]}. Use data of the same kind."
        )


def _kind_of_inputs(table: Encoding | None) -> str:
    return "a table with words, dates or gaps" if table and not table.is_identity else "numbers"
