output: null  # a CSV file to write, beside the one in the run
stages:
  predict:
    _target_: ropeway.pipelines.stages.predict.Predict
