_target_: ropeway.pipelines.training.schedules.cosine
final: 0.0  # the final learning rate, as a fraction of optimizer.lr
