# Any architecture of timm, with new weights or with model.pretrained=true. Further keys go to timm.create_model. It needs the extra `torch`.
_target_: timm.create_model
model_name: ???  # such as convnext_atto
