# @package _global_
# A small encoder for each input, such as a table's plain columns and its images, and one head over all. It brings its recipe.
defaults:
  - override /optimizer: adamw
  - override /schedule: cosine

model:
  _target_: ropeway.models.mixed.Mixed
  width: 64  # the size of each input's vector
  hidden: 256  # the size of the head's hidden layer
  dropout: 0.1
dataset:
  scaling: robust
optimizer:
  lr: 0.003
  clip_norm: 1.0
schedule:
  warmup_steps: 30
train:
  min_steps: 300
