"""The YAML options, their schema, and the code that turns Hydra's config into typed values.

May import only `ropeway`'s small shared modules, such as `errors` and `ranges`, and neither JAX nor
MLflow. No other package may import Hydra or OmegaConf.
"""
