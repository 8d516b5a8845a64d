_target_: ropeway.pipelines.training.schedules.step
at: [0.5, 0.75]  # shares of the run, after the warm-up
factor: 0.1
