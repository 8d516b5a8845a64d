defaults:
  - adam

_target_: ropeway.pipelines.training.optimizers.adamw
weight_decay: 0.01  # decoupled weight decay, which is not added to the gradient
