# @package _global_
defaults:
  - override /model: players
  - override /optimizer: adam
  - override /task: gan

optimizer:
  lr: 0.0005
  b1: 0.5
optimizers:
  critic_loss:
    lr: 0.001
train:
  batch_size: 64
  steps: 2000
  validate_every: 200
