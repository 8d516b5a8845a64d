"""Trained models: the value, its file, pretrained weights, adapters and checkpoints.

Start with `model.Trained`, the one value that stands for a trained model. It has a `blueprint`, a
`probe` and perhaps `adapters` on a `base`. `weights_file` is the one way to save it and to read it.
`stages.loading` finds it in a store, and checks it against today's code.

`pretrained` reads the weights that a new model starts from, with `architecture` for their settings
and `publishers` for their images. `torch_layout`, `transformers_folder` and `peft` are other tools'
formats. `checkpoints` hold a run that is under way.

May import `training`, `data`, `models` and `migrations`, and nothing of tracking.
"""
