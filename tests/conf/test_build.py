import re

import pytest

from ropeway.errors import UserError
from tests.support.driving import TINY, stage


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=mlp model.dropout=2", "model.dropout=2 should be less than 1"),
        ("model.hidden=5", "model.hidden=5 should be a list"),
        ("+model.hiden=[1,2]", "Did you mean model.hidden?"),
        ("~model.hidden", "needs model.hidden"),
        ("optimizer.momentum=fast", "optimizer.momentum=fast should be a valid number"),
        ("schedule=cosine schedule.final=2", "schedule.final=2 should be less than or equal to 1"),
        ("model._target_=nowhere.Net", "model._target_=nowhere.Net cannot be imported"),
        ("objective._target_=tests.support.own.mean_loss", "must give one loss for each example"),
        ("+metrics.m._target_=math.sqrt", "must take (labels, predictions)"),
        ("train.class_weights=[1,2]", "has 2 values for 10 classes"),
        ("dataset.labels=words", "dataset.labels=words should be 'index' or 'one_hot'"),
        ("+callbacks.x._target_=tests.support.own.StopAt", "needs callbacks.x.step"),
    ],
)
def test_a_targets_settings_are_checked_by_its_signature(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)), stage(f"{TINY} {overrides}"):
        pass


@pytest.mark.parametrize(
    ("target", "fix"), [("needy.Net", "Check that its packages"), ("nedy.Net", "as MODULE.NAME")]
)
def test_a_missing_module_is_told_from_one_whose_own_import_fails(
    target, fix, tmp_path, monkeypatch
):
    (tmp_path / "needy.py").write_text("import need")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=fix), stage(f"{TINY} model._target_={target}"):
        pass
