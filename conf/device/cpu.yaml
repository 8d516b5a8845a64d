_target_: ropeway.devices.xla.cpu
