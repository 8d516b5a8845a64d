# @package _global_
# Fine-tunes SmolLM2-135M with LoRA on a text or JSONL file. It needs dataset.path.
defaults:
  - override /dataset: text
  - override /model: gpt
  - override /task: language_model
  - override /optimizer: adamw
  - override /schedule: cosine

dataset:
  context: 128
  val_fraction: 0.02  # kept small: on a laptop, evaluating a sequence takes about half as long as training on it
  test_fraction: 0.02
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  lora:
    rank: 8
optimizer:
  lr: 0.001
  clip_norm: 1.0
schedule:
  warmup_steps: 10
  final: 0.1
train:
  batch_size: 2
  steps: 100
  validate_every: 50
  validate_first: true
