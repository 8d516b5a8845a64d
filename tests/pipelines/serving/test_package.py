"""The folder that a run leaves for MLflow."""

import optax

import ropeway
from tests.support import texts
from tests.support.driving import train


class NextToken(ropeway.Task):
    def losses(self, model, batch):
        logits, labels = model(batch["inputs"]), batch["labels"]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return {"loss": loss.mean(axis=1)}


def test_a_users_own_task_on_a_corpus_requires_the_library_of_its_tokenizer():
    model = "model=gpt model.width=8 model.layers=1 model.heads=2"
    task = f"task._target_={__name__}.NextToken"
    run = train(f"{texts.write_prose()} {model} {task} train.steps=1 train.batch_size=4")
    assert "tokenizers==" in (run.journal.artifacts / "model/requirements.txt").read_text()
