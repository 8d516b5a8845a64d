# Ronneberger et al.'s network for segmentation, with batch norm.
_target_: ropeway.models.unet.UNet
width: 16  # channels at full resolution
levels: 3  # resolutions; each further one halves the sides and doubles the channels
