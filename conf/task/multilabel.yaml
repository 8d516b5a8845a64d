# Any number of labels for each example.
_target_: ropeway.pipelines.tasks.multilabel.Multilabel
threshold: null  # the probability from which a label is given; null chooses on validation data
