"""From a table of texts to predictions, vectors and a served model."""

import base64
import random
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ropeway
from ropeway.errors import UserError
from ropeway.pipelines.tracking.delivery import deliver
from tests.stored import answers
from tests.support import driving, photos, tickets
from tests.support.driving import model_server, runs, train
from tests.support.tickets import TABLE, TUNING, sentence_vectors, write_encoder, write_tickets


@pytest.mark.slow
def test_a_label_that_needs_a_number_a_category_a_text_and_an_image_is_learnt_and_served(mlflow):
    write_encoder(layers=1)
    count, draw = 640, random.Random(0)
    table = photos.write_photos(count=count)
    is_late, is_old, is_plus = np.random.RandomState(1).rand(3, count) < 0.5
    votes = np.stack([table.pop("label") == "bright", is_late, is_old, is_plus])
    table = table.assign(
        note=[tickets.sentence(draw, "late" if x else "refund", 5) for x in is_late],
        age=30 + 30 * is_old + np.arange(count) % 11,
        plan=np.where(is_plus, "plus", "basic"),
        urgent=np.where(votes.sum(axis=0) >= 3, "yes", "no"),
    )
    table.to_csv("t.csv", index=False)
    data = "dataset=table dataset.path=t.csv dataset.label_column=urgent model.pretrained=encoder"
    shown = driving.ropeway(f"{data} train.epochs=15 optimizer.lr=0.0005").stdout
    assert re.search(r"Numbers +age\nCategories +plan.*\nText +note\nImages +scan", shown)
    # Without any one of the four, 3 rows in 16 would be wrong.
    run = runs(mlflow)[0]
    assert run.data.metrics["test/accuracy"] > 0.97
    new = table[:40].drop(columns="urgent")
    sent = new.assign(scan=[base64.b64encode(Path(x).read_bytes()).decode() for x in new["scan"]])
    with model_server(f"runs:/{run.info.run_id}/model", mlflow.tracking_uri) as ask:
        answer = pd.DataFrame(ask(dataframe_records=sent.to_dict("records"))["predictions"])
    assert ((answer["yes"] > 0.5) == (table["urgent"][:40] == "yes")).mean() > 0.9
    expected = ropeway.load("latest").predict(new)["yes probability"]
    np.testing.assert_allclose(answer["yes"], expected, atol=1e-5)


@pytest.mark.slow
def test_a_run_with_batches_of_several_lengths_resumes_exactly_and_scores_in_order(mlflow, capsys):
    write_encoder(layers=1)
    table = write_tickets(count=1200, longest=60)
    overrides = f"{TUNING} schedule=constant train.keep=last optimizer.lr=0.003"
    whole = train(f"{overrides} train.steps=40")
    assert re.search(r"padded to \d+ or \d+", shown := capsys.readouterr().out)
    assert whole.metrics["baseline/words/test/accuracy"] > 0.95 and "bag of words accuracy" in shown
    deliver(mlflow, train(f"{overrides} train.steps=30").journal)
    driving.ropeway("resume latest train.steps=40")
    assert runs(mlflow)[0].data.tags["weights.sha256"] == whole.tags["weights.sha256"]

    model, listed = (
        ropeway.load("latest"),
        pd.read_csv(whole.journal.artifacts / "reports/mistakes.csv"),
    )
    assert len(listed) > 5 and listed["body"][0][:40] in shown
    assert model.predict(listed["body"])["class"].tolist() == listed["said"].tolist()
    assert listed["true"].tolist() == table.set_index("body")["topic"][listed["body"]].tolist()
    together, texts = model.predict(table[:70])["probability"], table["body"]
    alone = [model.predict(texts[n])["probability"][0] for n in (0, 1, 2, 69)]
    np.testing.assert_allclose(together[[0, 1, 2, 69]], alone, atol=1e-5)


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_several_labels_and_amounts_are_learnt_from_words_beside_a_rival(task):
    table, words = tickets.tickets(400), ["late", "refund", "please"]
    labels = pd.DataFrame({x: table["body"].str.contains(x).astype(int) for x in words})
    pd.concat([table["body"], labels], axis=1).to_csv("tickets.csv", index=False)
    columns = f"dataset.label_column=[{','.join(words)}] dataset.text_columns=body"
    run = train(f"{TABLE} {columns} task={task} model=mixed train.steps=150")
    metric, scores = "micro_f1" if task == "multilabel" else "r2", run.metrics
    assert min(scores[f"test/{metric}"], scores[f"baseline/words/test/{metric}"]) > 0.8
    assert scores[f"baseline/test/{metric}"] < 0.6
    listed = pd.read_csv(run.journal.artifacts / "reports/mistakes.csv")
    assert [*listed] == ["example", "true", "said", "body"] and {*listed["body"]} <= {
        *table["body"]
    }


def test_a_model_of_a_users_strings_takes_text_in_every_form(mlflow):
    deliver(
        mlflow,
        train("dataset._target_=tests.support.tickets.as_strings model=mlp train.steps=3").journal,
    )
    texts, loaded = ["I cannot open invoice.xlsx", "/help"], ropeway.load("latest")
    served = answers.served(f"runs:/{loaded.run_id}/model", mlflow.tracking_uri)
    expected = loaded.predict(texts)["login probability"]
    for given in texts, [{"text": x} for x in texts], pd.DataFrame({"text": texts}):
        np.testing.assert_allclose(served.predict(given)["login"], expected, atol=1e-5)
    alone = [loaded.predict(x)["login probability"][0] for x in (texts[0], {"text": texts[1]})]
    np.testing.assert_allclose(alone, expected, atol=1e-5)
    assert expected[0] != expected[1] == loaded.predict(texts[1])["login probability"][0]


def test_a_published_encoder_embeds_a_table_with_its_ids_and_needs_no_run():
    arrays, table = write_encoder(), write_tickets(count=70)
    command = "pipeline=embed model.pretrained=encoder input=tickets.csv"
    train(f"{command} pipeline.output=vectors.parquet")
    found, expected = pd.read_parquet("vectors.parquet"), sentence_vectors(arrays, table["body"])
    assert found["id"].tolist() == table["id"].tolist() and found["row"].tolist() == [*range(1, 71)]
    np.testing.assert_allclose(np.stack(found["embedding"]), expected, atol=2e-6)
    frame = ropeway.load("encoder").embed("tickets.csv")
    np.testing.assert_allclose(frame.loc["T0003"], expected[3], atol=2e-6)
    table.assign(title=table["body"]).to_csv("tickets.csv", index=False)
    with pytest.raises(UserError, match=r"which column .* pipeline.columns"):
        train(command)


@pytest.mark.parametrize(
    "model",
    [
        "model=lenet5",
        "model=mlp model._target_=tests.e2e.test_texts.headless ~model.hidden ~model.dropout",
    ],
)
def test_the_vectors_are_what_the_last_layer_is_given(model, mlflow):
    deliver(mlflow, (run := train(f"{model} train.steps=2")).journal)
    images, loaded = np.random.RandomState(0).randint(16, size=(5, 8, 8)), ropeway.load("latest")
    last = "head" if "lenet5" in model else "layers.3"
    logits = (
        loaded.embed(images).to_numpy() @ run.weights[f"{last}.kernel"]
        + run.weights[f"{last}.bias"]
    )
    np.testing.assert_allclose(logits, loaded.model(loaded.preprocess(images)), atol=1e-5)


def headless(num_outputs, rngs):
    from flax import nnx

    layers = nnx.Linear(64, 7, rngs=rngs), nnx.relu, nnx.Linear(7, num_outputs, rngs=rngs)
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), *layers)
