"""Run in .venv-oracles: what transformers computes with a model, for a JSON request."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

sys.modules["torchvision"] = None  # which text needs nothing of, and which fits only some torches
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer  # noqa: E402

request = json.loads(Path(sys.argv[1]).read_text())
if "config" in request:  # a new model, in which no bias or scale has its usual value
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**request["config"]))
    for x in model.parameters():
        x.data += 0.3 * torch.randn_like(x)
    model.save_pretrained(request["model"])
tokenizer, answers = AutoTokenizer.from_pretrained(request["model"]), {}
answers["ids"] = request.get("ids") or tokenizer(request["text"])["input_ids"]
model, problems = AutoModelForCausalLM.from_pretrained(
    request["model"], dtype=torch.float32, output_loading_info=True
)
assert not any(problems.values()), problems
ids = torch.tensor([answers["ids"]])
output = model(ids, labels=ids)
answers["logits"] = output.logits[0].detach()
if request.get("gradients"):
    output.loss.backward()
    answers |= {name: x.grad for name, x in model.named_parameters()}
prompt = ids if "ids" in request else tokenizer(request["prompt"], return_tensors="pt").input_ids
greedy = model.generate(prompt, max_new_tokens=request["tokens"], do_sample=False)
answers["greedy"] = greedy[0] if "ids" in request else tokenizer.decode(greedy[0])
np.savez(sys.argv[2], **{name: np.asarray(x) for name, x in answers.items()})
