# One class for each example.
_target_: ropeway.pipelines.tasks.classification.Classification
threshold: null  # of two classes, the probability from which the second is given; null is 0.5
