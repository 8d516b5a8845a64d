defaults:
  - mindspore_cpu

_target_: ropeway.devices.ascend.target.ascend
fallback: ${outside_jobs:[mindspore_cpu,cpu]}  # devices to try if there is no NPU; off in a cluster job, where a fallback would waste the allocation
precision_mode: must_keep_origin_dtype  # the precision mode of CANN, Huawei's toolkit; another is allow_mix_precision
hf32: false  # true uses HF32, Ascend's counterpart of TF32: faster but less precise float32 convolutions and matrix products
kernels: compiled  # the kernels to try first: compiled (precompiled in CANN), or portable (those of device=mindspore_cpu, which CANN compiles at first use)
