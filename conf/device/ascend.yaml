_target_: ropeway.devices.ascend.target.ascend
fallback: ${outside_jobs:[cpu]}  # none in a scheduled job, where it would burn the allocation
