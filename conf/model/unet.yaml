# Ronneberger et al.'s network for segmentation, with batch norm.
_target_: ropeway.models.unet.UNet
width: 16  # channels at full resolution
levels: 3  # the number of resolutions; each level after the first halves the resolution and doubles the channels
