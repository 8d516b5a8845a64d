# @package _global_
# SmolLM2-135M, tuned with adapters on a text or on JSONL. It needs dataset.path.
defaults:
  - override /dataset: text
  - override /model: gpt
  - override /task: language_model
  - override /optimizer: adamw
  - override /schedule: cosine

dataset:
  context: 128
  val_fraction: 0.02  # scoring a window takes a laptop about half as long as training on it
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
