_target_: ropeway.devices.openvino.target.openvino
plugin: CPU  # OpenVINO's own name for a device: CPU, GPU, GPU.1, NPU
