"""Flax NNX models, each built from `input_shape`, its number of outputs and `rngs`.

They use plain NNX layers and know nothing of devices or pipelines.
"""
