_target_: contrastive.Contrastive
temperature: 0.2
noise: 0.5
