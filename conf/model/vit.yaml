# A Vision Transformer. With model.pretrained, what is null here comes from its config.json.
_target_: ropeway.models.vit.Vit
patch: null  # its side in pixels; null is an eighth of the image's, and at least 2
layers: null  # null is 4
width: null  # null is 64
heads: null  # null is 4
hidden: null  # units of the feed-forward layers; null is 4 times the width
dropout: 0.0
remat: false  # compute each block again in the backward pass, to save memory
usual_weights: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k
