"""LoRA on instructions as a bare loop with PEFT: MODEL JSON_FILE BATCH STEPS.

Each batch is padded to its longest chat, and only the answers count.
"""

import gzip
import json
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

name, file, size, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
tokenizer = AutoTokenizer.from_pretrained(name)


def tokenized(row: dict[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
    question = "\n".join(filter(None, [row["instruction"], row["input"]]))
    chat = [{"role": "user", "content": question}, {"role": "assistant", "content": row["output"]}]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    ids = torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False)[:-1])
    return ids, torch.where(torch.arange(len(ids)) < len(prompt), -100, ids)


with (gzip.open if file.endswith(".gz") else open)(file, "rb") as stream:
    examples = list(map(tokenized, json.load(stream)))
torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(r=8, lora_alpha=8, target_modules="all-linear")).train()
trained = [x for x in model.parameters() if x.requires_grad]
optimizer = torch.optim.AdamW(trained, 1e-3, weight_decay=0, fused=True)
for step, rows in enumerate(torch.randint(len(examples), (steps + 1, size))):
    if step == 1:
        started = time.perf_counter()
    ids, labels = zip(*(examples[row] for row in rows), strict=True)
    # The padding comes last, so causal attention needs no mask.
    batch = {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, -100)}
    optimizer.zero_grad()
    model(**batch, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
print("speed", steps * size / (time.perf_counter() - started))
