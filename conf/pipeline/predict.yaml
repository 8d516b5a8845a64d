output: null  # a CSV file to write, beside the one in the run; for masks, a folder
threshold: null  # the probability from which the second of two classes, or a label, is given
stages:
  predict:
    _target_: ropeway.pipelines.stages.predict.Predict
