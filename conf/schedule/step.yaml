_target_: ropeway.pipelines.training.schedules.step
at: [0.5, 0.75]  # when to lower the learning rate, as fractions of the steps after the warm-up
factor: 0.1  # multiplies the learning rate at each of those points
