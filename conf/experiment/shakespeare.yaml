# @package _global_
# A small GPT on characters, from scratch. It needs dataset.path.
defaults:
  - override /dataset: text
  - override /model: gpt
  - override /task: language_model
  - override /optimizer: adamw
  - override /schedule: cosine

dataset:
  context: 64
  split_by: position
  test_fraction: 0
optimizer:
  lr: 0.001
  b2: 0.99
  weight_decay: 0.1
  clip_norm: 1.0
schedule:
  warmup_steps: 100
  final: 0.1
train:
  batch_size: 12
  steps: 2000
  validate_every: 250
