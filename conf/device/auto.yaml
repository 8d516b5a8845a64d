# The best that JAX finds: a TPU, a GPU or the CPU.
_target_: ropeway.devices.xla.auto
native: true  # on an x86 CPU, use oneDNN and Ropeway's own kernels; false leaves everything to XLA
