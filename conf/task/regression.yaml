# Predicts one or several numbers for each example.
_target_: ropeway.pipelines.tasks.regression.Regression
loss: squared  # squared, absolute or huber; computed on standardised labels
huber_delta: 1.0  # where the Huber loss turns linear, in standard deviations of the labels
interval: null  # also predict an interval that holds the true value with this probability, such as 0.9
