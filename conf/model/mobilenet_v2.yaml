_target_: ropeway.models.mobilenet.MobileNetV2
stages: 7  # how many of its seven stages the network has, from the first on
dropout: 0.2  # the dropout rate before the head
usual_weights: timm/mobilenetv2_100.ra_in1k
