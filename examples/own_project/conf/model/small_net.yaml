_target_: models.small_net.SmallNet
width: 16
