"""A language model from its text to its users: trained, resumed, sampled, served and exported."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

from ropeway.errors import UserError
from tests.support import texts
from tests.support.driving import TINY, assembly_of, ropeway, runs, stage, states, train
from tests.support.matching import assert_matches

SLOW = pytest.mark.slow
LLAMA = "model=gpt model.pretrained=llama"
NO_SAMPLES = "task=language_model task.sample_tokens=0"


def write_sums(file="sums.jsonl"):
    """Answers of unequal lengths, so that a mean over examples is not the mean over tokens."""
    texts.write_lines(file, [{"prompt": f"{n}:", "completion": "x" * (n % 7)} for n in range(80)])
    return f"dataset=text dataset.path={file}"


def test_the_loss_is_the_mean_over_the_answers_tokens_and_only_sums_reach_the_host():
    arrays = texts.write_llama()
    overrides = f"{write_sums()} {LLAMA} {NO_SAMPLES} train.batch_size=6 parallel=data"
    with stage(overrides) as built:
        split, weights = built.assembly.data.test, built.assembly.weights()
        scores = built.scorer(weights, split)
        outputs, _ = next(built.scorer.evaluator.outputs(weights, split))
    losses = []
    for row in split.rows:
        prompt, answer = list(f"{row}:".encode()), [*b"x" * (row % 7), 261]
        logits = texts.llama_logits(arrays, texts.CONFIG, prompt + answer)
        losses += list(
            -log_softmax(logits, axis=1)[len(prompt) - 1 + np.arange(len(answer)), answer]
        )
    assert scores == pytest.approx(
        {"loss": np.mean(losses), "perplexity": np.exp(np.mean(losses))}, rel=1e-5
    )
    assert [x.shape[1:] for x in outputs[0]["loss"][0]] == [(2,), (2,)]
    assert outputs[1:] == ({}, {})


@SLOW
def test_it_has_the_gradients_of_one_device_however_its_batch_is_cut():
    placement = "parallel=data parallel.devices=2 train.accumulate=2"
    experiment = f"{write_sums()} {texts.SMALL_GPT} model.layers=1 optimizer.lr=0.01"
    assert_matches(experiment, placement, steps=2, tolerance=1e-5)


class Bigram(nnx.Module):
    """A user's language model, which knows nothing of a cache."""

    def __init__(self, num_outputs, rngs):
        self.table = nnx.Embed(num_outputs, num_outputs, rngs=rngs)

    def __call__(self, tokens):
        return self.table(tokens)


def test_a_model_without_a_cache_is_sampled_and_served_too():
    from mlflow.pyfunc import load_model

    Path("abc.txt").write_text("abcdefg" * 200)
    model = f"model=mlp ~model.hidden ~model.dropout model._target_={__name__}.Bigram"
    data = "dataset=text dataset.path=abc.txt dataset.context=8 task=language_model task.prompt=c"
    run = train(
        f"{data} {model} optimizer=adam optimizer.lr=1 train.steps=30 task.sample_tokens=12"
    )
    assert (run.journal.artifacts / "samples/step_0000030.txt").read_text() == "cdefgabcdefga"
    assert run.metrics["perf/tokens_per_second"] == 8 * run.metrics["perf/examples_per_second"]
    assert run.metrics["baseline/val/loss"] == pytest.approx(np.log(7), abs=0.01)
    served = load_model(run.journal.artifacts / "model")
    assert served.predict(["ab", "g"], {"tokens": 10}) == ["cdefgabcde", "abcdefgabc"]
    assert served.predict(pd.DataFrame({"id": ["a"], "prompt": ["d"]}), {"tokens": 2}) == ["ef"]
    for request, message in (
        (("x",), "character 'x'"),
        (("a" * 9,), "9 tokens"),
        (("a", {"top_p": 2.0}), "top_p"),
    ):
        with pytest.raises(ValueError, match=message):
            served.predict(*request)
    (file,) = (run.journal.artifacts / "model").rglob("weights.safetensors")
    broken = {name: np.full_like(x, np.nan) for name, x in load_file(file).items()}
    save_file(broken, file)
    with pytest.raises(ValueError, match="A prompt gives logits that are not finite"):
        load_model(run.journal.artifacts / "model").predict(["a"])


@SLOW
def test_adapters_learn_to_answer_resume_exactly_and_are_served_and_exported(mlflow):
    from mlflow.pyfunc import load_model

    texts.write_llama()
    answers = {"cat": "a mat", "dog": "to it"}
    roles = [[("user", q), ("assistant", a)] for q, a in answers.items()] * 12
    texts.write_lines(
        "chats.jsonl", [{"messages": [{"role": r, "content": x} for r, x in own]} for own in roles]
    )
    tuning = "experiment=lora model.pretrained=llama dataset.path=chats.jsonl dataset.context=null "
    tuning += "model.lora.alpha=4 optimizer.lr=0.03 schedule.horizon=200 train.validate_every=100"
    first = ropeway(f"{tuning} train.steps=100").stdout
    assert "whose answers alone count" in first
    assert "Training took val/loss from" in first
    ropeway("resume latest train.steps=200")
    ropeway(f"{tuning} train.steps=200")
    resumed, unbroken = runs(mlflow)
    assert resumed.data.tags["weights.sha256"] == unbroken.data.tags["weights.sha256"]
    assert resumed.data.tags["weights.step"] == "200"

    shown = ropeway("pipeline=generate from_run=latest pipeline.prompt=dog pipeline.temperature=0")
    assert "\n\nto it\n" in shown.stdout
    assert next(Path("mlruns").rglob("generated.txt")).read_text() == "to it"
    served = load_model(f"{unbroken.info.artifact_uri}/model")
    assert served.predict(list(answers), {"temperature": 0.0}) == list(answers.values())

    assert states(ropeway("pipeline=release from_run=latest").stdout)["register"] == "ran"
    folder = next(Path("mlruns").rglob("transformers"))
    config = json.loads((folder / "config.json").read_text())
    trained = next(Path(unbroken.info.artifact_uri.removeprefix("file://")).glob("weights.*"))
    data = "dataset=text dataset.path=chats.jsonl model=gpt"
    tuned, again = (
        assembly_of(f"{data} model.pretrained={x}") for x in (trained, folder.resolve())
    )
    tokens = tuned.data.train.take(np.arange(2))["inputs"]
    expected = [
        texts.llama_logits(load_file(folder / "model.safetensors"), config, x) for x in tokens
    ]
    session = onnxruntime.InferenceSession(folder.with_name("model.onnx"))
    np.testing.assert_allclose(session.run(None, {"inputs": tokens})[0], expected, atol=1e-3)
    assert again.data.source.part_hashes == tuned.data.source.part_hashes
    assert again.weights().params.keys() == tuned.weights().params.keys()
    for name, x in tuned.weights().params.items():
        np.testing.assert_array_equal(again.weights().params[name], x)


def test_a_pretrained_model_generates_by_its_seed_and_prints_no_control_character(capsys):
    texts.write_llama()
    command = f"pipeline=generate {LLAMA} \"pipeline.prompt='1, é'\" "
    command += "pipeline.tokens=60 pipeline.temperature=3"
    one, same, other = (
        (train(f"{command} seed={seed}").journal.artifacts / "generated.txt").read_bytes()
        for seed in (1, 1, 2)
    )
    assert one == same != other
    assert one.startswith("1, é".encode())
    assert min(one + other) < 9
    assert not {*capsys.readouterr().out} & {*map(chr, range(9))}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{LLAMA} pipeline.prompt={'x' * 97}", "pipeline.prompt has 97 tokens, and .* 96 at most"),
        ("", "needs a language model. Add from_run=RUN"),
        ("model.pretrained=llama", "Add model=gpt"),
        (f"{LLAMA} pipeline.top_p=1.5", "pipeline.top_p"),
        (f"{LLAMA} parallel=data", "runs on one device. Use parallel=single"),
    ],
)
def test_a_mistake_in_generation_makes_no_run(overrides, message):
    texts.write_llama()
    with pytest.raises(UserError, match=message):
        train(f"pipeline=generate {overrides}")
    assert not Path("outputs").exists()


@SLOW
@pytest.mark.parametrize("device", ["openvino", "mindspore_cpu device.threads=1"])
def test_a_bridge_generates_the_same_text_also_past_the_context(device):
    texts.write_llama(max_position_embeddings=40)
    command = f"pipeline=generate {LLAMA} pipeline.prompt={'x' * 34} pipeline.tokens=12"
    runs = [train(f"{command} device={x}") for x in ("cpu", device)]
    expected, found = ((x.journal.artifacts / "generated.txt").read_bytes() for x in runs)
    assert found == expected
    assert (runs[1].tags["device.actual"], runs[1].metrics["generate/tokens"]) == (
        device.split()[0],
        12,
    )


@SLOW
def test_a_model_that_cannot_be_downloaded_gets_one_message():
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("hub").resolve())}
    done = ropeway(
        "pipeline=generate model=gpt model.pretrained=some/model", 2, env=offline, fresh=True
    )
    assert "model.pretrained=some/model is not a folder, and cannot be downloaded" in done.stderr
    assert len(done.stderr.splitlines()) == 1


@SLOW
@pytest.mark.parametrize("device", ["openvino", "mindspore_cpu device.threads=1 parallel=data"])
@pytest.mark.parametrize("model", ["gpt", "vit"])
def test_both_transformers_pass_parity_with_their_attention_whole(model, device):
    texts.write_llama()  # whose attention is far from uniform
    small = (
        f"{write_sums()} {LLAMA} dataset.pack=false"
        if model == "gpt"
        else f"{TINY} model=vit model.layers=1"
    )
    run = train(f"{small} pipeline=parity pipeline.operators=none pipeline.steps=1 device={device}")
    assert run.tags["parity.verdict"] == "ok"
    graph = json.loads((run.journal.artifacts / "graph/graph.json").read_text())
    found = [(x["causal"], len(x["inputs"])) for x in graph["nodes"] if x["op"] == "attention"]
    assert found == ([(True, 3)] * 2 if model == "gpt" else [(False, 3)])
