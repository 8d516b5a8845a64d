_target_: ropeway.devices.xla.tpu
