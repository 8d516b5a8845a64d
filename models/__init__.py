"""Flax NNX models, each built from `input_shape`, its number of outputs and `rngs`.

Start with `lenet.py` for an image model, and with `gpt.py` for a transformer. `protocols.py` lists
all that a model may offer beside its call. `layers`, `blocks`, `attention`, `rope` and `columns`
hold the parts that models share. `families/` knows the published models of text, and `pytorch/`
imports any other model.

May import `conf` and `ropeway`'s small shared modules, but neither `devices` nor `pipelines`.
"""
