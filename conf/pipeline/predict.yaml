output: null  # where to write a copy of the run's predictions: a CSV file, or a folder for masks
overwrite: false  # whether output may replace files that Ropeway did not write, or that were changed since; it never replaces the input
threshold: null  # the lowest probability at which a label, or the second of two classes, is predicted; null keeps the run's threshold
stages:
  predict:
    _target_: ropeway.pipelines.stages.predict.Predict
