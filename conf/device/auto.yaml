# The best device that JAX finds: a TPU, a GPU or the CPU.
_target_: ropeway.devices.xla.auto
