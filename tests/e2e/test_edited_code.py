"""A run gives its original results after its code is edited, or stops and names the file."""

import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ropeway.pipelines.tracking.client import connect
from tests.support.driving import ropeway, runs

pytestmark = pytest.mark.slow
FIRST = "experiment=first train.epochs=3"


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starter")
    ropeway("init .", cwd=folder)
    ropeway(f"{FIRST} tracking.run_name=first", cwd=folder)
    ropeway("pipeline=register from_run=first pipeline.alias=champion", cwd=folder)
    np.save(folder / "new.npy", np.zeros((2, 2)))
    return folder


@pytest.fixture
def client(_trained, tmp_path):
    """The store of a copy of the starter project, whose run `first` is the champion."""
    shutil.copytree(_trained, tmp_path, dirs_exist_ok=True)
    return connect(f"sqlite:///{tmp_path / 'mlflow.db'}")


def edit(old, new, file="my_model.py"):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def test_every_use_stops_and_names_the_file_and_the_copy_brings_it_back(client):
    edit("relu", "tanh")
    for use in (
        "pipeline=evaluate from_run=first",
        "pipeline=predict from_run=first input=new.npy",
        "pipeline=export from_run=first",
        "pipeline=gate from_run=first pipeline.threshold=0",
        f"{FIRST} model.pretrained=first",
        f"{FIRST} model.pretrained={next(Path('outputs').glob('*/artifacts/weights.safetensors'))}",
    ):
        message = ropeway(use, code=2).stderr
        assert "my_model.py" in message and "gives other outputs" in message, use
    assert len(runs(client)) == 2

    message = ropeway("pipeline=evaluate from_run=first", code=2).stderr
    with zipfile.ZipFile(re.search(r"from (\S+\.zip)", message)[1]) as copy:
        copy.extract("my_model.py")
    edit("import jax\n", "import jax  # a comment changes nothing\n")
    edit("return self.head(x)", "logits = self.head(x)\n        return logits")
    ropeway("pipeline=evaluate from_run=first")
    first, *_, evaluated = runs(client)
    assert evaluated.data.metrics["test/loss"] == first.data.metrics["test/loss"]


def test_the_user_may_ask_for_the_code_as_it_is_now(client):
    edit("relu", "tanh")
    ropeway("pipeline=evaluate from_run=first tracking.trust=edits")
    first, *_, evaluated = runs(client)
    assert evaluated.data.metrics["test/loss"] > first.data.metrics["test/loss"] + 0.05


def test_a_champion_keeps_its_score_when_the_challenger_is_an_edit_of_its_file(client):
    edit("relu", "tanh")
    ropeway("experiment=first train.epochs=1 tracking.run_name=worse")
    closed = ropeway("pipeline=gate from_run=worse pipeline.beats=champion", code=1)
    assert "through its served model" in closed.stdout and "does not beat" in closed.stderr
    first, *_, gate = runs(client)
    assert gate.data.metrics["gate/holder/accuracy"] == first.data.metrics["best/val/accuracy"]


def test_a_resume_goes_on_after_a_comment_and_stops_after_a_change_to_training_alone(mlflow):
    ropeway("init .")
    edit(
        "        self.head =",
        "        self.drop = nnx.Dropout(0.1, rngs=rngs)\n        self.head =",
    )
    edit("self.head(x)", "self.head(self.drop(x))")
    ropeway("experiment=first train.epochs=1")
    edit("import jax\n", "import jax  # a comment changes nothing\n")
    ropeway("resume latest train.epochs=2")
    edit("Dropout(0.1", "Dropout(0.5")
    message = ropeway("resume latest train.epochs=3", code=2).stderr
    assert "my_model.py" in message and "trains differently" in message


def test_an_edit_to_the_datasets_function_is_named_and_other_settings_are_not(client):
    edit("import numpy as np", "import numpy as np  # a comment changes nothing", "my_data.py")
    ropeway("pipeline=evaluate from_run=first dataset.noise=0.3")
    edit("axis=1)", "axis=1) / 2", "my_data.py")
    message = ropeway("pipeline=evaluate from_run=first", code=2).stderr
    assert "(my_data.py), and its dataset gives other data" in message


ON_THE_HOST = """
import ropeway
from ropeway.pipelines.tasks.classification import Classification

def share(labels, predictions):
    return 0.25

class Task(Classification):
    def scores(self, evaluation):
        return super().scores(evaluation) | {"mine": 0.5}
"""


def test_an_edit_to_a_metric_or_to_a_tasks_scores_is_named(mlflow):
    Path("host.py").write_text(ON_THE_HOST)
    own = (
        "task=classification task._target_=host.Task +metrics.share={_target_:host.share,best:max}"
    )
    ropeway(f"model=mlp train.steps=1 {own} tracking.run_name=own")
    evaluate = "pipeline=evaluate from_run=own"
    edit("import ropeway\n", "# a comment changes nothing\n", "host.py")
    ropeway(evaluate)
    edit("0.25", "1.0", "host.py")
    assert "(host.py), and its metrics may give" in ropeway(evaluate, code=2).stderr
    edit("0.5", "1.0", "host.py")
    assert "(host.py), and its task may give" in ropeway(evaluate, code=2).stderr


def test_a_champion_is_not_given_other_features_and_may_be_given_more_rows(client):
    more = "np.r_[inputs, inputs[:90] + 0.01], np.r_[labels, labels[:90]]"
    edit("Examples(inputs, labels)", f"Examples({more})", "my_data.py")
    ropeway("experiment=first train.steps=1 tracking.run_name=worse")
    gate = "pipeline=gate pipeline.beats=champion from_run="
    assert "does not beat" in ropeway(f"{gate}worse", code=1).stderr
    edit("axis=1)", "axis=1) * -1", "my_data.py")
    ropeway("experiment=first train.epochs=1 tracking.run_name=mirrored")
    assert "(my_data.py), and its dataset gives other" in ropeway(f"{gate}mirrored", code=2).stderr


SCALED = """
import json, pathlib, ropeway
SCALE = json.loads(pathlib.Path("scale.json").read_text())

class Task(ropeway.Task):
    directions = {"mae": "min"}

    def losses(self, model, batch):
        error = model(batch["inputs"])[:, 0] - batch["labels"] / SCALE
        return {"loss": error**2, "mae": SCALE * abs(error)}
"""


def test_a_champions_task_may_get_another_loss_and_no_other_scale(mlflow):
    Path("scaled.py").write_text(SCALED)
    Path("scale.json").write_text("100")
    own = "dataset=diabetes model=mlp task._target_=scaled.Task optimizer=adam"
    ropeway(f"{own} train.steps=100 tracking.run_name=champion")
    ropeway("pipeline=register from_run=champion pipeline.alias=champion")
    gate = "pipeline=gate from_run=latest pipeline.beats=champion"
    edit("error**2", "abs(error)", "scaled.py")
    ropeway(f"{own} train.steps=2")
    assert "does not beat" in ropeway(gate, code=1).stderr
    Path("scale.json").write_text("300")
    message = ropeway("resume latest train.steps=3", code=2).stderr
    assert "(scale.json), and it trains differently" in message
    ropeway(f"{own} train.steps=2")
    assert "its task gives other losses" in ropeway(gate, code=2).stderr


def test_a_model_may_load_a_teacher_while_it_is_built(client):
    student = "import ropeway, my_model\ndef make(input_shape, num_outputs, width, rngs):\n"
    student += "    ropeway.load('first')\n"
    student += "    return my_model.MyModel(input_shape, num_outputs, width, rngs)\n"
    Path("student.py").write_text(student)
    ropeway("experiment=first train.steps=1 model._target_=student.make")
    assert runs(client)[-1].info.status == "FINISHED"


def test_another_folder_is_told_where_the_code_is(client):
    Path("notebooks").mkdir()
    evaluate = "pipeline=evaluate from_run=first tracking.uri=sqlite:///../mlflow.db"
    assert "is not in this folder (my_data.py" in ropeway(evaluate, 2, cwd="notebooks").stderr


def test_weights_that_were_changed_in_the_store_are_refused(client):
    for file in Path("mlruns").rglob("weights.safetensors"):
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(content[:-4] + np.float32(7).tobytes())
    for use in "evaluate", "register":
        assert "changed after it was saved" in ropeway(f"pipeline={use} from_run=first", 2).stderr
