_target_: ropeway.devices.xla.gpu
