"""Run in .venv-oracles: what transformers and sentence-transformers compute, for a JSON request."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

request, answers = json.loads(Path(sys.argv[1]).read_text()), {}
if request.get("sentences"):
    from sentence_transformers import SentenceTransformer

    answers["vectors"] = SentenceTransformer(request["model"]).encode(request["texts"])
else:
    if "config" in request:  # a new model, in which no bias or scale has its usual value
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_config(
            AutoConfig.for_model(**request["config"])
        )
        for x in model.parameters():
            x.data += 0.3 * torch.randn_like(x)
        model.save_pretrained(request["model"])
        AutoTokenizer.from_pretrained(request["tokenizer"]).save_pretrained(request["model"])
    model, problems = AutoModelForSequenceClassification.from_pretrained(
        request["model"], output_loading_info=True
    )
    assert request.get("is_bare") or not any(problems.values()), problems
    options = {"padding": True, "truncation": True, "max_length": request.get("length")}
    batch = AutoTokenizer.from_pretrained(request["model"])(request["texts"], **options)
    output = model.eval()(**batch.convert_to_tensors("pt"), output_hidden_states=True)
    answers = {"ids": batch["input_ids"], "logits": output.logits.detach()}
    answers["vectors"] = output.hidden_states[-1][:, 0].detach()
    if "config" in request:
        output.logits.square().sum().backward()
        answers |= {f"grad {name}": x.grad for name, x in model.named_parameters()}
np.savez(sys.argv[2], **{name: np.asarray(x) for name, x in answers.items()})
