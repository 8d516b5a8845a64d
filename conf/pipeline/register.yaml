name: ${tracking.experiment}  # the registered model's name
alias: candidate  # the alias that the new version gets
onnx: null  # an exported ONNX file, whose hash is recorded on the new version
stages:
  register:
    _target_: ropeway.pipelines.stages.register.Register
