name: ${tracking.experiment}  # of the registered model
alias: candidate
onnx: null  # an exported file, whose hash the version records
stages:
  register:
    _target_: ropeway.pipelines.stages.register.Register
