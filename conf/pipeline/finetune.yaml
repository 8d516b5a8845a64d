# First the head of model.pretrained alone, then the whole network for train.epochs.
head_epochs: 2
head_freeze: [body]  # model.freeze in the first stage: the layers that make up the body
body_lr_scale: 0.005  # the body's share of optimizer.lr in the second stage
freeze: ['*.norm']  # model.freeze in the second stage; new statistics would undo the head's work
stages:
  head:
    use: train
    overrides:
      model:
        freeze: ${pipeline.head_freeze}
      train:
        epochs: ${pipeline.head_epochs}
  all:
    use: train
    inputs: {model.pretrained: head.weights}
    overrides:
      model.lr_scale: ${same_for_each:${pipeline.head_freeze},${pipeline.body_lr_scale}}
      model:
        freeze: ${pipeline.freeze}
        lr_scale:  # joins the above, and keeps this key for the projects that set it
          body: ${if_among:body,${pipeline.head_freeze},${pipeline.body_lr_scale}}
