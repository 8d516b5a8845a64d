# Data parallelism in which each device holds only a shard of the weights and the optimizer state.
defaults:
  - data

shard_state: true
