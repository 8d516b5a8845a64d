stages:
  train:
    _target_: ropeway.pipelines.stages.train.Train
