"""Ropeway from Python and from a notebook."""

import doctest
import inspect
import io
import re
import shlex
from functools import partial
from pathlib import Path

import jax
import nbformat
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from nbclient import NotebookClient
from PIL import Image
from sklearn.datasets import load_diabetes, load_digits, load_iris

import ropeway
from ropeway.pipelines.tracking.journal import Journal
from ropeway.pipelines.tracking.run import RunSpec
from tests.support import driving, tables, texts
from tests.support import own_tasks as own
from tests.support.driving import ROOT, job, train
from tests.support.forking import warm_starts
from tests.support.own_tasks import using

pytestmark = pytest.mark.usefixtures("mlflow")
SLOW = pytest.mark.slow


def loaded(overrides):
    run = train(f"train.epochs=2 {overrides}")
    return ropeway.load(run.journal.id), run


def by_the_pipeline(model, path):
    run = train(f"pipeline=predict from_run={model.run_id} input={path}")
    return run.journal.artifacts


@SLOW
def test_images_give_one_answer_as_files_arrays_and_rows_and_through_the_module():
    model, _ = loaded("model=lenet5 optimizer=adam optimizer.lr=0.01")
    digits = load_digits(as_frame=True)
    images = digits.images[:40]
    answer = model.predict(images)
    assert (answer["class"].astype(int) == digits.target[:40]).mean() > 0.8
    for same in images[..., None], images[:, None], images.reshape(40, 64), images.tolist():
        pd.testing.assert_frame_equal(model.predict(same), answer)
    pd.testing.assert_frame_equal(model.predict(digits.data[5:9]), answer[5:9], atol=1e-5)
    assert isinstance(model.model, nnx.Module)
    probabilities = nnx.softmax(model.model(model.preprocess(images)))
    np.testing.assert_allclose(probabilities, answer.iloc[:, 2:], atol=1e-5)

    Path("new").mkdir()
    for number in range(3):
        Image.fromarray((images[number] * 255 / 16).astype("u1")).save(f"new/{number}.png")
    from_files = model.predict("new")
    assert list(from_files["file"]) == ["0.png", "1.png", "2.png"]
    np.testing.assert_allclose(from_files.iloc[:, 3:], answer.iloc[:3, 2:], atol=0.02)
    listed = model.predict(["new/2.png", Path("new/0.png")])
    assert list(listed["probability"]) == list(from_files["probability"][[2, 0]])

    for wrong, words in [
        (images[0], "one example"),
        (images[:, :4], "has 4×8 values"),
        (images * np.nan, "NaN"),
        (images / 16, "Multiply them by 16"),
        ([images[0], images[1, :4]], "differ in shape"),
        ("nothing.csv", "nothing.csv"),
    ]:
        with pytest.raises(ropeway.UserError, match=words):
            model.predict(wrong)


@SLOW
def test_a_table_is_predicted_as_by_the_pipeline_from_a_file_a_frame_or_records():
    tables.write_customers()
    model, _ = loaded(
        "dataset=table dataset.path=customers.csv dataset.label_column=churned model=mlp"
    )
    expected = pd.read_csv(by_the_pipeline(model, "new_customers.csv") / "predictions.csv")
    rows = pd.read_csv("new_customers.csv").iloc[::-1, ::-1]
    with pytest.warns(UserWarning, match="rare code"):
        from_file, from_frame = model.predict("new_customers.csv"), model.predict(rows)
        from_records = model.predict(rows.to_dict("records"))
    assert list(from_file.columns) == list(expected.columns[1:])
    for found in from_file, from_frame.sort_index(), from_records[::-1]:
        np.testing.assert_allclose(found["probability"], expected["probability"], atol=2e-6)
    with pytest.raises(ropeway.UserError, match="is missing"):
        model.predict(rows.iloc[:, :2])


@SLOW
def test_a_regression_matches_a_frames_columns_by_name():
    model, _ = loaded("dataset=diabetes model=mlp train.epochs=10")
    inputs, amounts = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    answer = model.predict(inputs.iloc[:, ::-1])
    assert np.corrcoef(answer.iloc[:, 0], amounts)[0, 1] > 0.6
    pd.testing.assert_frame_equal(answer, model.predict(inputs.to_numpy()), atol=1e-3)


def test_labels_come_with_their_probabilities_and_follow_a_threshold():
    model, _ = loaded(using(own.three_labels, own.Linear))
    answer = ropeway.load(model.name, "pipeline.threshold=0.3").predict(np.eye(5))
    assert list(answer["sad"]) == list(answer["sad probability"] >= 0.3)


@SLOW
def test_masks_are_class_indices_and_a_files_has_its_size():
    model, _ = loaded(
        f"{using(own.masks, own.Pixelwise)} optimizer=adam optimizer.lr=0.1 train.epochs=12"
    )
    examples = own.masks().train
    masks = model.predict(images := examples.inputs[:9])
    np.testing.assert_array_equal(masks, model.model(model.preprocess(images)).argmax(axis=-1))
    assert len(np.unique(masks)) > 1
    Image.fromarray(examples.inputs[0, ..., 0]).resize((24, 16)).save("a.png")
    written = Image.open(by_the_pipeline(model, "a.png") / "predictions/a.png")
    np.testing.assert_array_equal(model.predict("a.png"), np.asarray(written)[None])


@pytest.mark.parametrize(
    "parts",
    [(own.unlabelled, own.Linear, own.Denoising), (own.sentences, own.Tagger, own.Tagging)],
    ids=["an array", "a dict"],
)
def test_a_task_without_predict_gives_the_models_output(parts):
    model, _ = loaded(using(*parts))
    inputs = parts[0]().train.inputs
    answer = model.predict(inputs)
    direct = model.model(model.preprocess(inputs))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), answer, direct)
    assert {len(x) for x in jax.tree.leaves(answer)} == {own.COUNT}


def test_a_module_that_was_edited_in_this_session_is_read_again(monkeypatch):
    source = "from tests.support.own_tasks import Linear\nclass Net(Linear):\n"
    source += "    def __call__(self, x): return {} * super().__call__(x)\n"
    monkeypatch.syspath_prepend(Path.cwd())
    Path("edited.py").write_text(source.format(1))
    before, _ = loaded(f"{using(own.four_classes, own.Linear)} model._target_=edited.Net")
    Path("edited.py").write_text(source.format(-1))
    with pytest.raises(ropeway.UserError, match=r"has changed \(edited.py\)"):
        ropeway.load(before.run_id)
    after = ropeway.load(before.run_id, "tracking.trust=edits")
    np.testing.assert_array_equal(after.model(np.eye(5)), -before.model(np.eye(5)))


@SLOW
def test_a_prompt_is_continued_as_by_the_pipeline():
    texts.write_prose()
    small = "model.layers=1 model.width=16 model.heads=2 dataset.context=16 train.steps=3"
    model, _ = loaded(f"experiment=shakespeare dataset.path=prose.txt {small}")
    run = train(f"pipeline=generate from_run={model.run_id} pipeline.prompt=the pipeline.tokens=9")
    text = (run.journal.artifacts / "generated.txt").read_text()
    assert model.predict(["the"], tokens=9) == [model.predict("the", tokens=9)] == [text[3:]]
    assert model.predict("the", tokens=9, seed=1) != text[3:]


@SLOW
def test_every_public_name_has_an_example_that_holds():
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), io.StringIO()
    config, first = job().config, ["run", "sweep", "runs", "load"]
    names = {"ropeway": ropeway, "jax": jax, "jnp": jax.numpy, "np": np}
    names |= {"experiment": config.experiment, "data": ropeway.load_dataset(config.dataset)}
    names["run"] = ropeway.Run(RunSpec(journal := Journal.new(Path("elsewhere")), "example"), {})
    journal.folder.mkdir(parents=True)
    with warm_starts():
        for name in [*first, *sorted({*ropeway.__all__} - {*first, "Event"})]:  # which is a union
            text = inspect.getdoc(getattr(ropeway, name))
            test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
            outcome = runner.run(test, out=report.write, clear_globs=False)
            assert test.examples, name
            assert outcome == (0, len(test.examples)), report.getvalue()
            names["result"] = test.globs["result"]


@SLOW
def test_a_sweep_gives_its_failed_trials_too_and_runs_has_mlflows_values(mlflow):
    words = shlex.split("model=mlp train.epochs=1 tracking.tags.team=a sweep.workers=1")
    with warm_starts(), pytest.warns(UserWarning, match="1 of 2 trials failed"):
        trials = ropeway.sweep(*words, "optimizer.lr=1e30,0.05", quiet=True)
    assert trials[["status", "optimizer.lr"]].values.tolist() == [
        ["FINISHED", 0.05],
        ["FAILED", 1e30],
    ]
    stored = mlflow.get_run(trials["run_id"][0]).data
    assert trials["test/accuracy"][0] == stored.metrics["test/accuracy"]
    every = ropeway.runs()
    assert (len(every), set(every["tags.team"]), every["optimizer.lr"].dtype) == (3, {"a"}, float)
    assert set(trials["parent_id"]) == {every["run_id"].iloc[-1]}
    assert ropeway.runs("tracking.experiment=other").empty


@SLOW
@pytest.mark.parametrize(("call", "seeds"), [(ropeway.run, "seed=0"), (ropeway.sweep, "seed=0,1")])
def test_quiet_hides_the_output_and_no_warning(call, seeds, capsys):
    Path("t.csv").write_text(
        "x,label\n" + "".join(f"{n % 2 + n / 999},{n % 2}\n" for n in range(80))
    )
    Path("noisy.py").write_text("import warnings\ndef call(event): warnings.warn('My own')")
    words = (
        "dataset=table dataset.path=t.csv model=mlp train.steps=1 device=tpu device.fallback=cpu"
    )
    own = "+callbacks.c={_target_:noisy.call,_partial_:true}"
    with warm_starts(), pytest.warns(UserWarning) as caught:
        call(*words.split(), own, seeds, quiet=True)
    texts = [str(warning.message) for warning in caught]
    for words in "FALLBACK: This run", "My own", "gives the label away":
        assert sum(words in text for text in texts) == 1, texts
    assert ({warning.filename for warning in caught}, capsys.readouterr().out) == ({__file__}, "")


@SLOW
def test_a_frame_is_trained_on_resumed_and_reused(mlflow):
    flowers = load_iris(as_frame=True).frame.sample(frac=1, random_state=0)
    words = "model=mlp", "optimizer.lr=0.05", "train.epochs=20", "dataset.val_fraction=0.3"
    with warm_starts():
        result = ropeway.run(*words, data=flowers, quiet=True)
        first, again = (
            ropeway.sweep(*words, "seed=0,1", data=x, quiet=True) for x in (flowers, flowers.copy())
        )
    assert (ropeway.load(result).predict(flowers)["class"] == flowers["target"]).mean() > 0.8
    assert first.equals(again) and len(first) == 2
    assert "after step" in driving.ropeway(f"resume {result.run_id} train.epochs=21").stdout


@pytest.mark.parametrize(
    ("words", "data", "message"),
    [
        ((), [1], "Give a pandas DataFrame"),
        (("dataset=digits",), pd.DataFrame({"a": [1]}), "both name the data"),
        ((), pd.DataFrame({"a": [1, "b"]}), "column a .* one type"),
    ],
)
def test_a_frame_that_cannot_be_used_is_refused(words, data, message):
    with pytest.raises(ropeway.UserError, match=message):
        ropeway.run(*words, data=data)


def test_a_result_keeps_a_metrics_name_as_text():
    result = ropeway.Result("1", "a", {"test/<b>": 0.5}, {}, {}, Path())
    assert "<td>&lt;b&gt;</td><td>0.5</td>" in result._repr_html_()


@SLOW
def test_the_example_notebook_runs():
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": "."}}).execute()
    outputs = [x for cell in notebook.cells for x in cell.get("outputs", ())]
    shown = "".join(x.get("data", {}).get("text/html", "") for x in outputs)
    assert re.search(
        r'(?s)<td>accuracy</td><td>0\.9.*<img alt="Learning curves".*probability', shown
    )
    assert [x.text for x in outputs if x.get("name") == "stderr"] == []
