_target_: ropeway.pipelines.workers.local.LocalLauncher
