# First the head of model.pretrained alone, then the whole network for train.epochs.
head_epochs: 2
body_lr_scale: 0.005  # the body's share of optimizer.lr in the second stage
freeze: ['*.norm']  # model.freeze in the second stage; new statistics would undo the head's work
stages:
  head:
    use: train
    overrides:
      model: {freeze: [body]}
      train:
        epochs: ${pipeline.head_epochs}
  all:
    use: train
    inputs: {model.pretrained: head.weights}
    overrides:
      model:
        freeze: ${pipeline.freeze}
        lr_scale:
          body: ${pipeline.body_lr_scale}
