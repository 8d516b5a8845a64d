split: test  # train, val or test
stages:
  evaluate:
    _target_: ropeway.pipelines.stages.evaluate.Evaluate
