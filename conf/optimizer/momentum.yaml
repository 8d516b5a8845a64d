_target_: ropeway.pipelines.training.optimizers.sgd
lr: 0.01
momentum: 0.9
nesterov: false
