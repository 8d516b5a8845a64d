"""A chat model from its data to its users: tuned, asked, served, exported and tuned again."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ropeway as library
from ropeway.errors import UserError
from ropeway.pipelines.data.fields.sampling import Sampling, generate_together, generate_tokens
from ropeway.pipelines.tasks.decoding import decoder_of
from ropeway.pipelines.trained import weights_file
from tests.support import texts
from tests.support.driving import assembly_of, ropeway, runs, stage, train
from tests.support.texts import chat

SLOW = pytest.mark.slow
LLAMA = "model=gpt model.pretrained=llama"
ANSWERS = {"cat": "it", "dog": "to it"}
TOKENS = np.array([[260, 97, 98, 261, 10, 260, 99]], np.int32)


def write_base_model():
    """A model in bfloat16 that has never ended a text with the token that ends its chats' turns."""
    arrays = texts.write_llama(dtype=jnp.bfloat16, tie_word_embeddings=True, eos_token_id=0)
    arrays["model.embed_tokens.weight"][260:] = 0
    save_file(arrays, "llama/model.safetensors")
    config = {"chat_template": texts.CHAT_TEMPLATE}
    Path("llama/tokenizer_config.json").write_text(json.dumps(config))
    texts.write_lines("chats.jsonl", [chat(*x, system="Hi") for x in ANSWERS.items()] * 12)
    return "experiment=lora model.pretrained=llama dataset.path=chats.jsonl"


def logits_of(source):
    assembly = assembly_of(f"{texts.write_prose()} model=gpt model.pretrained={source}")
    return jax.jit(assembly.network.apply)(assembly.weights(), TOKENS)


def test_a_frozen_base_keeps_its_type_and_computes_what_it_does_in_float32():
    found = []
    for dtype in "null", "float32":
        with stage(f"{write_base_model()} model.lora.base_dtype={dtype}") as built:
            trainer = built.trainer
            trainer.start(trainer.step.initial_state(built.assembly.weights()))
            for step in 8, 9:
                trainer.program.run(*built.batches.chunk(range(step, step + 1)))
            found.append(trainer.program.read().weights.params)
            listing = trainer.program.listings()["stablehlo.txt"]
            assert ("ropeway_dense_product" in listing) == (
                dtype == "null" and bool(built._target.info.kernels)
            )
    narrow, wide = found
    assert {narrow[x].dtype.name for x in ("embed.embedding", "blocks.0.mlp.up.kernel")} == {
        "bfloat16"
    }
    assert np.abs(narrow["embed.adapter_rows"]).max() > 1e-4
    for name, x in wide.items():
        np.testing.assert_allclose(narrow[name].astype("f4"), x, atol=2e-5)


def test_prompts_of_different_lengths_get_together_what_each_gets_alone():
    texts.write_llama(max_position_embeddings=48)
    assembly = assembly_of(f"{texts.write_prose()} {LLAMA}")
    tokenizer, model = assembly.task.tokenizer, assembly.network.bound(assembly.weights())
    prompts, sampling = [range(60, 60 + n) for n in (33, 45, 36)], Sampling(1, 50, 0.9, 1.3)
    alone = [
        [*generate_tokens(decoder_of(model, 16, 99), tokenizer, x, 9, sampling)] for x in prompts
    ]
    found = [*generate_together(decoder_of(model, 16, 99, 4), tokenizer, prompts, 9, sampling)]
    assert [[token for row, token in found if row == n] for n in range(3)] == alone
    assert len({*map(tuple, alone)}) == 3


def test_a_published_model_is_scored_without_a_run_as_training_scores_it_at_its_start():
    with stage(recipe := write_base_model()) as built:
        expected = built.scorer(built.assembly.weights(), built.assembly.data.val)["loss"]
    run = train(f"{recipe} pipeline=evaluate pipeline.split=val model.lora.rank=null")
    assert run.metrics["val/loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(UserError, match=r"needs weights\. Add from_run"):
        train("pipeline=evaluate")


@SLOW
def test_a_base_model_learns_to_stop_and_every_route_gives_its_answers(mlflow):
    from mlflow.pyfunc import load_model, scoring_server

    shown = ropeway(
        f"{write_base_model()} optimizer.lr=0.03 train.steps=200 train.validate_every=200"
    )
    assert "with the embeddings of <s> </s>" in shown.stdout
    (run,) = runs(mlflow)
    rows = [
        chat("dog", "to it"),
        {"question": "cat", "answer": "no"},
        {"prompt": "cat"},
    ]
    texts.write_lines("asked.jsonl", rows)
    shown = ropeway("pipeline=generate from_run=latest input=asked.jsonl pipeline.temperature=0")
    assert "has trained on 1 of these 2 answers" in shown.stderr
    lines = next(Path("mlruns").rglob("generated.jsonl")).read_text().splitlines()
    assert [json.loads(x)["generated"] for x in lines] == ["to it", "it", "it"]
    scores = runs(mlflow)[-1].data.metrics
    assert [scores[f"generate/{x}"] for x in ("stopped", "exact_match", "exact_match_unseen")] == [
        1,
        0.5,
        0,
    ]

    asked = chat("dog")["messages"]
    assert library.load(run.info.run_id).predict([{"messages": asked}, "cat"], temperature=0) == [
        "to it",
        "it",
    ]
    served = load_model(f"{run.info.artifact_uri}/model")

    def answer_to(request):
        arguments = (
            json.dumps(request),
            "application/json",
            served,
            served.metadata.get_input_schema(),
        )
        return json.loads(scoring_server.invocations(*arguments).response)

    def post(**request):
        (choice,) = answer_to({"messages": asked, "temperature": 0} | request)["choices"]
        return choice["message"]["content"], choice["finish_reason"]

    assert [post(max_tokens=None), post(max_tokens=2), post(stop=[" "])] == [
        ("to it", "stop"),
        ("to", "length"),
        ("to", "stop"),
    ]
    answer = served.predict({"messages": asked, "temperature": 0, "max_completion_tokens": 1})
    assert answer["choices"][0]["message"]["content"] == "t"
    for inputs in [*ANSWERS], {"prompt": [*ANSWERS]}:
        found = answer_to({"inputs": inputs, "params": {"temperature": 0.0}})
        assert found == {"predictions": [*ANSWERS.values()]}
    with pytest.raises(ValueError, match="has the tools, which the chat template drops"):
        post(tools=[{"name": "add"}, {"name": "sub"}])

    ropeway(f"pipeline=export from_run={run.info.run_id}")
    merged, adapter = (next(Path("mlruns").rglob(x)).resolve() for x in ("transformers", "adapter"))
    assert {x.dtype.name for x in load_file(merged / "model.safetensors").values()} == {"bfloat16"}
    assert json.loads((merged / "generation_config.json").read_text())["eos_token_id"] == [0, 261]
    command = f"pipeline=generate model=gpt model.pretrained={merged} pipeline.chat=true"
    assert "\nto it\n" in ropeway(f"{command} pipeline.prompt=dog pipeline.temperature=0").stdout
    file = Path(run.info.artifact_uri.removeprefix("file://"), weights_file.FILE_NAME)
    network, weights = weights_file.read(weights_file.beside(file), "the run").built("fp32")
    np.testing.assert_allclose(logits_of(adapter), network.apply(weights, TOKENS), atol=1e-4)


@SLOW
def test_preferences_are_learnt_resume_exactly_and_export_with_a_base_that_has_no_name(mlflow):
    ropeway(f"{write_base_model()} train.steps=2 train.keep=last")
    pairs = [{"question": f"{n}", "chosen": "a" * (1 + n % 9), "rejected": "b"} for n in range(60)]
    texts.write_lines("pairs.jsonl", pairs)
    recipe = (
        f"experiment=dpo dataset.path=pairs.jsonl model.pretrained={runs(mlflow)[0].info.run_id}"
    )
    recipe += " optimizer.lr=0.01 schedule.horizon=16 train.validate_every=8"
    ropeway(f"{recipe} train.steps=8")
    ropeway("resume latest train.epochs=1")
    ropeway(f"{recipe} train.epochs=1")
    _, resumed, unbroken = runs(mlflow)
    assert resumed.data.tags["weights.sha256"] == unbroken.data.tags["weights.sha256"]
    first = mlflow.get_metric_history(unbroken.info.run_id, "val/loss")[0]
    assert (first.step, first.value) == (0, pytest.approx(np.log(2)))
    assert unbroken.data.metrics["test/accuracy"] == 1
    assert unbroken.data.metrics["test/margin"] > 0.1
    ropeway(f"pipeline=evaluate from_run={unbroken.info.run_id}")
    assert runs(mlflow)[-1].data.metrics["test/margin"] == pytest.approx(
        unbroken.data.metrics["test/margin"]
    )
    ropeway(f"pipeline=export from_run={unbroken.info.run_id} pipeline.onnx=false")
    merged, adapter = (next(Path("mlruns").rglob(x)).resolve() for x in ("transformers", "adapter"))
    np.testing.assert_allclose(logits_of(adapter), logits_of(merged), atol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, r"has use_dora=true \(supported: false\). Merge it with PEFT"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights="pissa"'),
        ({"base_model_name_or_path": "/gone"}, "is an adapter, and its base /gone cannot be read"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(config, message):
    texts.write_llama()
    Path("adapter").mkdir()
    save_file({}, "adapter/adapter_model.safetensors")
    usual = {"peft_type": "LORA", "base_model_name_or_path": "llama"}
    Path("adapter/adapter_config.json").write_text(json.dumps(usual | config))
    with pytest.raises(UserError, match=message):
        logits_of("./adapter")


@SLOW
@pytest.mark.parametrize("device", ["openvino", "mindspore_cpu device.threads=1 parallel=fsdp"])
def test_adapters_on_a_base_in_bfloat16_pass_parity(device):
    parity = "pipeline=parity pipeline.operators=none pipeline.steps=2"
    assert train(f"{write_base_model()} {parity} device={device}").tags["parity.verdict"] == "ok"


@SLOW
def test_openvino_tunes_a_base_in_float16_on_packed_chats_as_the_cpu_does():
    texts.write_llama(dtype=np.float16)
    texts.write_lines("a.jsonl", [chat(f"{n}", "a" * (1 + n % 7)) for n in range(40)])
    recipe = "experiment=lora model.pretrained=llama dataset.path=a.jsonl train.steps=6"
    ours, expected = (
        train(f"{recipe} device={x}").metrics["test/loss"] for x in ("openvino", "cpu")
    )
    assert ours == pytest.approx(expected, rel=1e-5)
