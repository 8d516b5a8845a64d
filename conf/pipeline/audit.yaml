stages:
  audit:
    _target_: ropeway.pipelines.stages.audit.Audit
