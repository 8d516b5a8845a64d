"""Run in .venv-oracles: what transformers, PEFT and TRL compute. FUNCTION, with request.json."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

sys.modules["torchvision"] = None  # which text needs nothing of, and which fits only some torches
import peft  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402


def tokens(cases):
    """The tokens of each case's text or chat, by the tokenizer in its folder."""
    found = []
    for case in cases:
        tokenizer = AutoTokenizer.from_pretrained(case.pop("folder"))
        if "text" in case:
            found.append(tokenizer(case["text"])["input_ids"])
        else:
            found.append(tokenizer.apply_chat_template(**case, return_dict=False))
    return {str(n): x for n, x in enumerate(found)}


def _with_adapter(folder, **options):
    name = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, folder, **options)


def logits(adapter, ids):
    return {"logits": _with_adapter(adapter)(torch.tensor(ids)).logits.detach()}


def new_adapter(base, adapter, ids, config):
    """Saves a random adapter, and gives its logits."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
    for x in model.parameters():
        x.data += 0.1 * torch.randn_like(x) * x.requires_grad
    model.save_pretrained(adapter)
    return {"logits": model(torch.tensor(ids)).logits.detach()}


def dpo(model, reference, rows):
    """TRL's loss for all the rows as one batch, and its gradients."""
    import datasets
    import trl

    models = [AutoModelForCausalLM.from_pretrained(x) for x in (model, reference)]
    config = trl.DPOConfig(
        "trl", use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
    )
    data, tokenizer = datasets.Dataset.from_list(rows), AutoTokenizer.from_pretrained(model)
    trainer = trl.DPOTrainer(*models, config, train_dataset=data, processing_class=tokenizer)
    loss = trainer.compute_loss(trainer.model, trainer.data_collator([*trainer.train_dataset]))
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in models[0].named_parameters()}


answers = globals()[sys.argv[1]](**json.loads(Path("request.json").read_text()))
np.savez("answers.npz", **{name: np.asarray(x) for name, x in answers.items()})
