# Infers the task from the data, and uses its default settings. If the labels are ambiguous, the run stops and asks.
_target_: ropeway.pipelines.tasks.auto.Auto
