"""Each family of language model trains everywhere, and reads what it writes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import jax
import numpy as np
import pytest

from ropeway.pipelines.tasks.decoding import empty_cache, next_logits
from ropeway.pipelines.trained import transformers_folder
from tests.support.driving import assembly_of, needs_hub, ropeway, train
from tests.support.texts import write_prose

SMALL = "model=gpt model.layers=2 model.width=16 model.heads=4"
YARN = "{rope_type:yarn,factor:4,original_max_position_embeddings:8}"
VARIANTS = {
    "mistral": "model.sliding_window=5 model.kv_heads=2",
    "qwen2": f"model.rope_scaling={YARN}",
    "qwen3": "model.head_size=6 model.tie_embeddings=false",
    "gpt2": "",
}


def experiment(family):
    return f"{write_prose()} {SMALL} model.family={family} {VARIANTS[family]}"


@pytest.mark.parametrize("family", VARIANTS)
def test_its_export_loads_again_and_its_cache_changes_no_logit(family):
    assembly, draw = assembly_of(experiment(family)), np.random.RandomState(0)
    network, tokens = assembly.network, draw.randint(10, size=(1, 12), dtype=np.int32)
    weights = jax.tree.map(lambda x: draw.normal(0, 0.5, x.shape).astype("f4"), network.shapes)
    logits = jax.jit(network.apply)(weights, tokens)

    transformers_folder.write(Path("written"), network, weights.arrays, assembly.blueprint)
    again = assembly_of(f"{write_prose()} model=gpt model.pretrained=written")
    np.testing.assert_array_equal(jax.jit(again.network.apply)(again.weights(), tokens), logits)

    model, cache = network.bound(weights), empty_cache(network.structure, 16)
    for start in 0, 4, 8:
        last, cache = model(next_logits, tokens[:, start : start + 4], cache)
        np.testing.assert_allclose(last, logits[:, start + 3], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", VARIANTS)
def test_it_passes_parity_on_two_mindspore_ranks(family):
    ranks = "device=mindspore_cpu device.threads=1 parallel.devices=2"
    parity = "pipeline=parity pipeline.operators=none pipeline.steps=1 model.layers=1"
    assert train(f"{experiment(family)} {ranks} {parity}").tags["parity.verdict"] == "ok"


@pytest.mark.slow
def test_a_run_records_the_revision_and_can_name_it():
    needs_hub()

    def tags(name):
        images = "dataset=synthetic dataset.shape=[8,8,3] dataset.train_size=64"
        return assembly_of(f"{images} model=resnet18 model.pretrained={name}").pretrained.tags

    latest = tags(name := "timm/resnet18.a1_in1k")
    assert len(commit := latest["pretrained.revision"]) == 40
    assert tags(f"{name}@{commit}") == latest | {"pretrained.origin": f"{name}@{commit}"}
    error = ropeway(f"model=resnet18 model.pretrained={name}@no-such-branch", code=2).stderr
    assert "cannot be downloaded" in error


class Gated(BaseHTTPRequestHandler):
    """Answers as the hub does to someone who has not accepted a model's licence."""

    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()
        self.wfile.write(json.dumps({"error": "Access is restricted."}).encode())

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_a_gated_model_says_how_to_get_access():
    with HTTPServer(("127.0.0.1", 0), Gated) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": "hub"}
        arguments = f"{write_prose()} model=gpt model.pretrained=their/model"
        error = ropeway(arguments, code=2, env=env | {"NO_PROXY": "127.0.0.1"}, fresh=True).stderr
        server.shutdown()
    assert "is gated. Accept its licence" in error
    assert "HF_TOKEN" in error
