# @package _global_
# It needs a teacher, such as teachers.large=RUN.
defaults:
  - override /model: mlp
  - override /optimizer: adam
  - override /task: distillation

model:
  hidden: [32]
optimizer:
  lr: 0.003
train:
  epochs: 10
