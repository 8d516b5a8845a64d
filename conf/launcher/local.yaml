_target_: ropeway.pipelines.scheduling.workers.local.LocalLauncher
