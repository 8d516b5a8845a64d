# One class for each example.
_target_: ropeway.pipelines.tasks.classification.Classification
