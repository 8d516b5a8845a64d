# @package _global_
# A small ensemble for tables and arrays of features, with its recipe. Null settings of train follow from the number of rows.
defaults:
  - override /optimizer: adamw
  - override /schedule: cosine

model:
  _target_: ropeway.models.tabular.Tabular
  members: 8  # perceptrons that share their kernels, and whose outputs are averaged
  layers: 2
  width: 128  # the size of each member's hidden layers
  dropout: 0.15
dataset:
  scaling: robust
optimizer:
  lr: 0.005
  b2: 0.95
  weight_decay: 0.05
  clip_norm: 1.0
schedule:
  warmup_steps: 30
train:
  epochs: null
  batch_size: null
