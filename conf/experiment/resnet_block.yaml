# @package _global_
# Two steps of one wide residual block on constant input. The first loss is near ln 1001.
defaults:
  - override /dataset: synthetic
  - override /model: resnet_block
  - override /optimizer: momentum

dataset:
  shape: [14, 14, 2048]
  classes: 1001
  train_size: 32
  test_size: 0
  fill: 0.01
  label: 1
  val_fraction: 0
  mean: 0
  std: 1
model:
  channels: 2048
  norm_momentum: 0.1
optimizer:
  lr: 0.1
train:
  steps: 2
  log_every: 1
