# Fine-tunes model.pretrained in two stages: first only the head, then the whole network for train.epochs.
head_epochs: 2  # epochs of the first stage
head_freeze: [body]  # the body's layers, which the first stage freezes (its model.freeze)
body_lr_scale: ${oc.select:model.lr_scale.body,0.005}  # the multiplier of optimizer.lr for the body in the second stage
freeze: ['*.norm']  # the layers that the second stage freezes (its model.freeze); the head was fitted to these norm layers' statistics
stages:
  head:
    use: train
    overrides:
      model:
        freeze: ${pipeline.head_freeze}
      train:
        epochs: ${pipeline.head_epochs}
        min_steps: ${train.min_steps}
  all:
    use: train
    inputs: {model.pretrained: head.weights}
    overrides:
      model.lr_scale: ${same_for_each:${pipeline.head_freeze},${pipeline.body_lr_scale}}
      model:
        freeze: ${pipeline.freeze}
