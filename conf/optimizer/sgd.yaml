_target_: ropeway.pipelines.training.optimizers.sgd
lr: 0.1
momentum: 0.0
nesterov: false
