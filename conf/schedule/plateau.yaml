# Lowers the rate when a validation metric has stopped improving, as PyTorch's ReduceLROnPlateau does.
_target_: ropeway.pipelines.training.schedules.Plateau
monitor: loss  # a metric of the validation split
factor: 0.1  # by which the rate is multiplied each time
patience: 10  # validations without improvement that are tolerated; the next one lowers the rate
threshold: 1.0e-4  # the share of the best score by which a score must beat it
cooldown: 0  # validations after a change that do not count against the patience
final: 0.0  # the lowest rate, as a share of optimizer.lr
