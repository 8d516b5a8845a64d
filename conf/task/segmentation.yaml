# A class for each pixel.
_target_: ropeway.pipelines.tasks.segmentation.Segmentation
dice: 0.0  # the weight of the Dice loss, which is added to the cross-entropy
