"""Flax NNX models, each built from `input_shape`, its number of outputs and `rngs`.

They use plain NNX layers. They may import `conf` and `ropeway`'s small shared modules, such as
`ranges`, but neither `devices` nor `pipelines`.
"""
