"""Flax NNX classifiers, each built from `input_shape`, `num_classes` and `rngs`.

They use plain NNX layers and know nothing of devices or pipelines.
"""
