# Any number of labels for each example.
_target_: ropeway.pipelines.tasks.multilabel.Multilabel
threshold: null  # the lowest probability at which a label is predicted; null tunes one per label on validation data
