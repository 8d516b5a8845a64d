_target_: ropeway.pipelines.sweeps.local.LocalLauncher
