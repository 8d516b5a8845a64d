"""The steps of the shipped models, as a card would get them, against the limits of CANN.

The limits are those that CANN's documents of its operators give for the Atlas A2 and A3.
"""

import functools
from dataclasses import replace

import pytest

from ropeway.devices.ascend import kernels
from ropeway.devices.ascend.kernels import ON_A_CARD
from ropeway.devices.ascend.source import module_of
from ropeway.devices.graph.ir import TUPLE, WHOLE
from ropeway.devices.graph.recognition import keep_whole
from ropeway.devices.graph.translate import Translation
from ropeway.devices.sharding.transform import on_shards
from ropeway.devices.target import Signature
from tests.support.driving import composer, stage
from tests.support.graph_steps import translated
from tests.support.matching import assert_matches
from tests.support.own_methods import formula
from tests.support.own_tasks import membranes, using
from tests.support.texts import SMALL_GPT, write_lines, write_prose
from tests.support.tickets import TABLE, write_tickets

SLOW = pytest.mark.slow
DATA = "dataset=synthetic dataset.train_size=32 dataset.test_size=0 dataset.val_fraction=0"
SIZES = {
    "lenet5": "[32,32,1]",
    "mlp": "[28,28,1]",
    "resnet_block": "[32,32,3]",
    "resnet20": "[32,32,3]",
    "resnet18": "[224,224,3]",
    "resnet50": "[224,224,3]",
    "mobilenet_v2": "[224,224,3]",
    "vit": "[32,32,3]",
    "unet": None,
    "gpt": None,
    "bert": None,
    "tabular": "[20]",
    "mixed": "[32,32,3]",
    "timm": "[64,64,3] model.model_name=test_convnext",
}
FLOATS = {"float32", "float16", "bfloat16"}
MOST_AXES, MOST_SIDE, MOST_STRIDE, MOST_SIZE = 8, 255, 63, 1_000_000


@functools.cache
def graph_of(model, replicas):
    data = f"{DATA} dataset.shape={SIZES[model]}"
    if model == "unet":
        data = (
            f"{using(membranes)} dataset.val_fraction=0 dataset.test_fraction=0 train.batch_size=4"
        )
    if model == "gpt":
        data = write_prose()
    if model == "bert":
        write_tickets()
        data = f"{TABLE} model.pretrained=false"
    return translated(f"{data} model={model}", replicas, ON_A_CARD.lowerings).graph


def breaches(graph):
    for node in (*graph.state, *graph.fed, *graph.nodes):
        attrs, types = node.attrs, {x.dtype for x in node.inputs}
        rules = {
            "rank": len(node.shape) <= MOST_AXES and node.size < 2**31,
            "type": node.dtype in {*FLOATS, "int32", "uint8", "bool", TUPLE},
            "floats": node.op not in {"matmul", "conv", *WHOLE} or node.inputs[0].dtype in FLOATS,
        }
        if node.op.startswith("conv"):
            x, kernel = node.inputs[-2:]
            rules |= {
                "one type": len(types) == 1,
                "filter": max(*kernel.shape[2:], *attrs["dilation"]) <= MOST_SIDE,
                "padding": all(0 <= n <= MOST_SIDE for pair in attrs["padding"] for n in pair),
                "stride": max(attrs["strides"]) <= MOST_STRIDE,
                "size": max(*x.shape, *kernel.shape) <= MOST_SIZE,
                "groups": attrs["groups"] == 1 or attrs["groups"] == x.shape[1] == kernel.shape[0],
            }
        if "_pool" in node.op:
            pairs = zip(attrs["padding"], attrs["window"], strict=True)
            rules["padding"] = all(max(pair) <= size // 2 for pair, size in pairs)
        yield from ((node.layer, node.op, rule) for rule, holds in rules.items() if not holds)


def filters(graph):
    return {node.inputs[-1].shape[2:] for node in graph.nodes if node.op.startswith("conv")}


def test_every_shipped_model_is_listed():
    assert sorted(composer().groups["model"]) == sorted([*SIZES, "auto", "torch"])  # as timm


@SLOW
@pytest.mark.parametrize("model", SIZES)
def test_a_step_on_two_cards_keeps_to_the_limits_and_to_the_models_own_filters(model):
    graph = graph_of(model, 2)
    assert list(breaches(graph)) == []
    held = [x for node in graph.state for x in node.holds if x.name.endswith(".kernel")]
    assert filters(graph) == {x.shape[2:] for x in held if len(x.shape) == 4}


@SLOW
@pytest.mark.parametrize("task", ["language_model", "preference"])
def test_packed_chats_keep_to_the_limits_and_get_the_fused_kernel_for_their_mask(task):
    answers = {"language_model": ["completion"], "preference": ["chosen", "rejected"]}[task]
    rows = [{"prompt": f"Say {n}."} | {k: k * (1 + n % 3) for k in answers} for n in range(40)]
    write_lines("rows.jsonl", rows)
    data = "dataset=text dataset.path=rows.jsonl dataset.pack=true train.batch_size=8"
    model = f"model=gpt model.layers=1 model.lora.rank=2 task={task} train.precision=bf16"
    graph = translated(f"{data} {model}", 2, ON_A_CARD.lowerings).graph
    assert list(breaches(graph)) == []
    assert module_of(graph, ON_A_CARD.lowerings).calls["FlashAttentionScoreGrad"] == 1


@SLOW
def test_a_loss_over_gathered_rows_keeps_to_the_limits():
    overrides = f"{DATA} model=mlp {formula('gathered_labels')}"
    assert list(breaches(translated(overrides, 2, ON_A_CARD.lowerings).graph)) == []


@SLOW
def test_a_gradient_that_is_a_convolution_with_a_large_filter_would_be_noticed():
    graph = translated(f"{DATA} dataset.shape=[300,300,1] model=lenet5", whole=()).graph
    assert ("conv1", "conv", "filter") in breaches(graph)
    assert (296, 296) in filters(graph)


@pytest.mark.parametrize(
    ("model", "most"),
    [("lenet5", 80), ("resnet20", 400), pytest.param("resnet50", 1000, marks=SLOW)],
)
def test_a_step_has_few_calls(model, most):
    module = module_of(graph_of(model, 1), ON_A_CARD.lowerings)
    lines = [line for line in module.source.splitlines() if line.startswith("    v")]
    assert sum(module.calls.values()) == sum("ops.reshape(" not in line for line in lines) <= most


@pytest.mark.parametrize(("precision", "fused"), [("bf16", 2), ("fp32", 0)])
def test_a_card_gets_one_kernel_for_each_attention_and_norm(precision, fused):
    model = f"model=gpt model.layers=2 model.width=32 model.heads=2 train.precision={precision}"
    graph = translated(f"{write_prose()} {model}").graph
    calls = module_of(graph, ON_A_CARD.lowerings).calls
    assert (calls["RmsNorm"], calls["RmsNormGrad"]) == (5, 5)
    assert [calls.get(f"FlashAttentionScore{x}", 0) for x in ("", "Grad")] == [fused, fused]


@pytest.mark.parametrize(
    "settings",
    [
        "model.layers=1 model.width=16 model.vocabulary=150000 dataset.context=256",
        "model.layers=8 model.width=16 model.remat=true dataset.context=64",
        "model.layers=8 model.width=256 model.lora.rank=1 parallel=fsdp parallel.devices=4",
    ],
)
def test_a_card_computes_logits_blocks_and_gathered_weights_again_instead_of_keeping_them(settings):
    def peak(lowerings):
        with stage(f"{write_prose()} model=gpt train.batch_size=4 {settings}") as built:
            trainer, info = built.trainer, built._target.info
            signature = Signature.of(trainer.shapes, *built.batches.first())
            step = on_shards(
                replace(trainer.step, rewrite=keep_whole), signature.state, info.sharding
            )
            signature = replace(signature, state=info.sharding.shapes(signature.state))
            return Translation(
                step, signature, info.replicas, "Ascend", lowerings
            ).graph.peak_bytes()

    on_a_card = kernels.ON_A_CARD.lowerings
    assert peak(on_a_card) < 0.6 * peak(on_a_card.keys() - {"after"})


@pytest.mark.slow
def test_recomputing_as_on_a_card_changes_no_gradient(monkeypatch):
    monkeypatch.setitem(kernels.PORTABLE, "after", kernels.COMPILED["after"])
    experiment = f"{write_prose()} {SMALL_GPT} model.width=32 model.remat=true"
    assert_matches(
        experiment, "device=mindspore_cpu device.threads=1 parallel=fsdp", steps=2, tolerance=1e-5
    )
