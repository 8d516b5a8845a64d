# Fails if a run's validation score misses pipeline.threshold, or does not beat the model version in pipeline.beats.
metric: null  # the validation metric to check; null is train.monitor
threshold: null  # the worst score that passes; null is no threshold
name: ${tracking.experiment}  # the registered model's name
beats: null  # an alias of that model; the version that has it is scored again and must be beaten
stages:
  gate:
    _target_: ropeway.pipelines.stages.gate.Gate
