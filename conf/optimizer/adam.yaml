_target_: ropeway.pipelines.training.optimizers.adam
lr: 0.001
b1: 0.9
b2: 0.999
eps: 1.0e-8
