"""Pretrained weights that are named on the Hugging Face hub."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.driving import assembly_of, needs_hub, ropeway
from tests.support.texts import write_prose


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
