# One amount for each example, or several.
_target_: ropeway.pipelines.tasks.regression.Regression
loss: squared  # or absolute, or huber; of standardised labels
huber_delta: 1.0  # where the Huber loss turns linear, in standard deviations of the labels
