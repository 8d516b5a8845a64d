_target_: ropeway.pipelines.training.schedules.constant
