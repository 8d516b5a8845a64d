steps: 3  # training steps to compare; 0 leaves the model out
operators: full  # the operator suite: full, short or none
tolerance: null  # relative error; null follows the coarser of the two precisions
gradient_tolerance: null  # null is the square root of the tolerance; up to 0.03 for a deep model
reference:
  device: cpu
  devices: 1
  precision: fp32
stages:
  parity:
    _target_: ropeway.pipelines.stages.parity.Parity
