_target_: ropeway.models.mlp.Mlp
hidden: [128]  # the size of each hidden layer
dropout: 0.2
