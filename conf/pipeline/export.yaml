onnx: true  # false writes only the folder for transformers, which model=gpt has
tolerance: null  # ONNX Runtime's relative error against the model; null is as for fp32 parity
stages:
  export:
    _target_: ropeway.pipelines.stages.export.Export
