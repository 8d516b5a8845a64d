metric: null  # on validation data; null is train.monitor
threshold: null  # the worst score that passes
name: ${tracking.experiment}  # of the registered model
beats: null  # an alias of that model, whose holder is scored again and must be beaten
stages:
  gate:
    _target_: ropeway.pipelines.stages.gate.Gate
