# Runs the step on the CPU, op by op and without compiling it, so print and breakpoint work in a model.
_target_: ropeway.devices.xla.interpreter
