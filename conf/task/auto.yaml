# The task that the data leaves no doubt about, with its default settings.
_target_: ropeway.pipelines.tasks.auto.Auto
