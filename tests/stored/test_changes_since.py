"""A release's runs have no probe and no record of their examples, yet give no wrong result."""

import pytest

from tests.stored.released import FIRST, SECOND, assert_tested_as
from tests.support.driving import runs

pytestmark = pytest.mark.slow


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("release", "name"), [(FIRST, "table"), (SECOND, "own_task")], ids=[str(FIRST), str(SECOND)]
)
def test_an_edit_is_found_through_the_served_model_and_a_comment_is_not(release, name, tmp_path):
    project, old = release.unpack(tmp_path), release.expected["experiments"][name]
    evaluate = f"pipeline=evaluate from_run={old['finished']}"
    edit(project.folder / "mine.py", "import signal", "import signal  # a comment")
    (run,) = project.new_runs(evaluate)
    assert_tested_as(run.data.metrics, old["result"])
    edit(project.folder / "mine.py", "nnx.tanh", "nnx.relu")
    for use in evaluate, f"resume {old['interrupted']}":
        assert "has changed (mine.py)" in project.ropeway(use, code=2).stderr


def test_an_edit_to_a_tasks_metric_is_found_through_the_stored_scores(tmp_path):
    project, old = SECOND.unpack(tmp_path), SECOND.expected["experiments"]["own_task"]
    edit(project.folder / "mine.py", "self.std * abs(error)", "abs(error)")
    message = project.ropeway(f"pipeline=evaluate from_run={old['finished']}", code=2).stderr
    assert "(mine.py), and it gives other scores" in message


def test_an_old_champion_keeps_its_score_after_an_edit(tmp_path):
    project, old = SECOND.unpack(tmp_path, "starter"), SECOND.expected["starter"]
    project.ropeway(f"pipeline=register from_run={old['finished']} pipeline.alias=champion")
    edit(project.folder / "my_model.py", "relu", "tanh")
    project.ropeway("experiment=first model.width=16 train.epochs=1 tracking.run_name=worse")
    output = project.ropeway("pipeline=gate from_run=worse pipeline.beats=champion", code=1)
    assert "through its served model" in output.stdout
    gate, champion = runs(project.client)[-1], project.client.get_run(old["finished"])
    assert gate.data.metrics["gate/holder/accuracy"] == champion.data.metrics["best/val/accuracy"]


@pytest.mark.parametrize(
    ("release", "file"), [(FIRST, "table.csv"), (SECOND, "customers.csv")], ids=str
)
def test_a_sorted_table_is_asked_about(release, file, tmp_path):
    project, old = release.unpack(tmp_path), release.expected["experiments"]["table"]
    header, *rows = (project.folder / file).read_text().splitlines()
    (project.folder / file).write_text("\n".join([header, *sorted(rows, reverse=True)]))
    evaluate = f"pipeline=evaluate from_run={old['finished']}"
    assert "has no record of the examples" in project.ropeway(evaluate, code=2).stderr
    project.ropeway(f"{evaluate} tracking.trust=data")
