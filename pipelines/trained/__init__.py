"""Trained models: the value, its file, pretrained weights, adapters and checkpoints.

`model.Trained` is the one value that stands for a trained model, and `weights_file` is the one way
to save it and to read it. `stages.loading` finds it in a store, and checks it against today's code.

May import `training`, `data` and `migrations`, and nothing of tracking.
"""
