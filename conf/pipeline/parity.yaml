# Checks that the chosen device and precision compute the same results as a reference device.
steps: 3  # training steps to compare; 0 runs only the operator tests
operators: full  # the suite of single-operator tests to run: full, short or none
tolerance: null  # the largest relative error allowed; null depends on the lower of the two precisions (1e-4 for fp32)
gradient_tolerance: null  # the same for gradients; null is the square root of pipeline.tolerance, raised to at most 0.03 for a deep model in fp32
fade_kinks: null  # leave out the gradients near the kink of a ReLU, which rounding may flip; null does so for a deep model
reference:
  device: cpu  # the device to compare with
  devices: 1  # how many devices the reference uses
  precision: fp32
stages:
  parity:
    _target_: ropeway.pipelines.stages.parity.Parity
