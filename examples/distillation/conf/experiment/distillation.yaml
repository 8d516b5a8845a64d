# @package _global_
# It needs a teacher, such as teachers.large=RUN.
defaults:
  - override /model: mlp
  - override /optimizer: adam

task:
  _target_: distillation.Distillation
  temperature: 2.0
model:
  hidden: [32]
optimizer:
  lr: 0.003
train:
  epochs: 10
