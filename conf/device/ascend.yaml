defaults:
  - mindspore_cpu

_target_: ropeway.devices.ascend.target.ascend
fallback: ${outside_jobs:[mindspore_cpu,cpu]}  # none in a scheduled job: it would burn the allocation
precision_mode: must_keep_origin_dtype  # or another of CANN's, such as allow_mix_precision
hf32: false  # true is faster, and keeps fewer bits in float32 convolutions and products
kernels: compiled  # or portable: the rehearsal's operators, which CANN compiles at first use
