# @package _global_
# Trains and validates on one batch, whose loss should fall to nearly 0.
debug:
  overfit: true
train:
  steps: 300
  validate_every: 50
  validate_first: true
  monitor: loss
  patience: null
