"""Opening someone else's run runs no code of their choice."""

from pathlib import Path

import pytest

from tests.support.driving import TINY, ropeway

pytestmark = pytest.mark.slow
MODEL = """
from ropeway.models.mlp import Mlp

def build(input_shape, num_outputs, rngs, extra):
    return Mlp(input_shape, num_outputs, hidden=(4,), dropout=0.0, rngs=rngs)
"""
OPTION = """
_target_: mine.build
extra: {_target_: os.makedirs, _args_: [made], exist_ok: true}
"""


def test_an_installed_function_runs_only_in_the_runs_own_project_or_when_trusted(tmp_path):
    theirs, mine = tmp_path / "theirs", tmp_path / "mine"
    (theirs / "conf/model").mkdir(parents=True)
    (theirs / "conf/model/mine.yaml").write_text(OPTION)
    for folder in theirs, mine:
        folder.mkdir(exist_ok=True)
        (folder / "mine.py").write_text(MODEL)
    ropeway(f"{TINY} model=mine train.steps=2 tracking.run_name=run", cwd=theirs)
    store, evaluate = f"tracking.uri=sqlite:///{theirs}/mlflow.db", "pipeline=evaluate from_run=run"
    evaluate += " pipeline.split=train"
    file = next(theirs.glob("outputs/*/artifacts/weights.safetensors"))
    same_model = f"{TINY} model._target_=mine.build ~model.hidden ~model.dropout +model.extra=0"
    for use in (
        evaluate,
        "resume run train.steps=4",
        "reproduce run",
        f"model=mlp {same_model} model.pretrained=run",
        f"model=mlp {same_model} model.pretrained={file}",
    ):
        message = ropeway(f"{use} {store}", code=2, cwd=mine).stderr
        assert "os.makedirs" in message and "tracking.trust=code" in message, use
    assert not Path(mine, "made").exists()
    ropeway(f"{evaluate} {store} tracking.trust=code", cwd=mine)
    assert Path(mine, "made").exists()

    ropeway("clean --yes --only folders", cwd=theirs)
    assert not file.exists()
    ropeway(evaluate, cwd=theirs)
