# @package _global_
# Teaches SmolLM2-135M-Instruct to prefer the chosen answers, with LoRA and direct preference optimization. It needs dataset.path.
defaults:
  - override /dataset: text
  - override /model: gpt
  - override /task: preference
  - override /optimizer: adamw
  - override /schedule: cosine

dataset:
  val_fraction: 0.1
  test_fraction: 0.05
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 8
optimizer:
  lr: 0.00005
  clip_norm: 1.0
schedule:
  warmup_steps: 10
  final: 0.1
train:
  batch_size: 4
  epochs: 1
  min_steps: 60
  validate_first: true
