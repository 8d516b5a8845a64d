onnx: true  # write an ONNX file; false writes only the Hugging Face transformers folder, which needs model=gpt or model=bert
tolerance: null  # the largest relative error allowed between ONNX Runtime and the model; null is 1e-4, as for fp32 parity
stages:
  export:
    _target_: ropeway.pipelines.stages.export.Export
