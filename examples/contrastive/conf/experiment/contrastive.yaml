# @package _global_
defaults:
  - override /model: mlp
  - override /optimizer: adam
  - override /task: contrastive

train:
  batch_size: 64
  epochs: 10
