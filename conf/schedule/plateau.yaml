# Lowers the learning rate when a validation metric has stopped improving, as PyTorch's ReduceLROnPlateau does.
_target_: ropeway.pipelines.training.schedules.Plateau
monitor: loss  # the validation metric to watch
factor: 0.1  # multiplies the learning rate at each reduction
patience: 10  # validations without improvement that are tolerated; the next one lowers the rate
threshold: 1.0e-4  # the relative gain over the best score that counts as an improvement
cooldown: 0  # validations after a reduction that do not count against the patience
final: 0.0  # the lowest learning rate, as a fraction of optimizer.lr
