# @package _global_
defaults:
  - override /model: mlp
  - override /optimizer: adam

task:
  _target_: contrastive.Contrastive
  temperature: 0.2
  noise: 0.5
train:
  batch_size: 64
  epochs: 10
