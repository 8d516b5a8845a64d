_target_: ropeway.models.mlp.Mlp
hidden: [128]
dropout: 0.2
