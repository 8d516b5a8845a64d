"""The weights that `from_run` names."""

from ropeway.conf.schema import Precision
from ropeway.errors import UserError
from ropeway.pipelines.data.splits import Dataset
from ropeway.pipelines.terminal import shape_text
from ropeway.pipelines.tracking.store import Store, StoredRun
from ropeway.pipelines.training import weights_file
from ropeway.pipelines.training.network import Network


def load_trained(store: Store, run: StoredRun, precision: Precision) -> weights_file.Trained:
    with store.artifact(run, weights_file.FILE_NAME) as file:
        return weights_file.load(file, precision)


def check_fit(network: Network, data: Dataset) -> None:
    """Refuse data that the network would misread."""
    stored = network.preprocessing
    differences = {
        "example shape": (shape_text(data.example_shape), shape_text(stored.stored_shape)),
        "largest stored value": (f"{data.source.max_value:g}", f"{stored.max_value:g}"),
        "class list": (data.source.class_names, network.class_names),
    }
    for what, (found, wanted) in differences.items():
        if found != wanted:
            raise UserError(
                f"The dataset's {what} is {str(found)[:120]}, and from_run was trained with "
                f"{str(wanted)[:120]}. Use data of the same kind."
            )
