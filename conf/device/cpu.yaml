_target_: ropeway.devices.xla.cpu
native: true  # on an x86 CPU, use oneDNN and Ropeway's own kernels; false leaves everything to XLA
