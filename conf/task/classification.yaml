# One class for each example.
_target_: ropeway.pipelines.tasks.classification.Classification
threshold: null  # with two classes, the lowest probability at which the second is predicted; null is 0.5
