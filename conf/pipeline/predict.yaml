output: null  # a CSV file to write, beside the one in the run; for masks, a folder
stages:
  predict:
    _target_: ropeway.pipelines.stages.predict.Predict
