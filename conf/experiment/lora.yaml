# @package _global_
# Fine-tunes SmolLM2-135M with LoRA: for three epochs on instructions or chats, and for 100 steps on plain text. It needs dataset.path.
defaults:
  - override /dataset: text
  - override /model: gpt
  - override /task: language_model
  - override /optimizer: adamw
  - override /schedule: cosine

dataset:
  val_fraction: ${if_data:answers,0.1,0.02}
  test_fraction: ${if_data:answers,0.05,0.02}
model:
  pretrained: ${if_data:chats,HuggingFaceTB/SmolLM2-135M-Instruct,HuggingFaceTB/SmolLM2-135M}
  lora:
    rank: 8
optimizer:
  lr: 0.001
  clip_norm: 1.0
schedule:
  warmup_steps: 10
  final: 0.1
train:
  batch_size: ${if_data:answers,4,2}
  epochs: 3
  steps: ${if_data:answers,null,100}
  min_steps: ${if_data:answers,60,null}
  validate_every: ${if_data:answers,null,50}
  validate_first: true
