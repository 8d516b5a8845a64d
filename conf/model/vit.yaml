# A Vision Transformer. With model.pretrained, null settings come from the pretrained model's config.json.
_target_: ropeway.models.vit.Vit
patch: null  # the patch size in pixels; null is an eighth of the image's longer side, and at least 2
layers: null  # transformer blocks; null is 4
width: null  # the embedding size; null is 64
heads: null  # attention heads; null is 4
hidden: null  # the hidden size of the feed-forward layers; null is 4 times the width
dropout: 0.0
remat: false  # gradient checkpointing: recompute each block in the backward pass, to save memory
usual_weights: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k
