# The CPU, op by op with no compilation of the step: print and breakpoint work in a model.
_target_: ropeway.devices.xla.interpreter
