_target_: ropeway.pipelines.training.schedules.cosine
final: 0.0  # the last rate, as a share of optimizer.lr
