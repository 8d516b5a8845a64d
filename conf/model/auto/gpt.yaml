# @package _global_
defaults:
  - /model/gpt@model
  - override /optimizer: adamw
  - override /schedule: cosine

optimizer:
  lr: ${if:${model.pretrained},${if:${model.lora.rank},1.0e-3,5.0e-5},1.0e-3}
  clip_norm: 1.0
schedule:
  warmup_steps: 20
  final: 0.1
train:
  batch_size: 8
  epochs: 3
