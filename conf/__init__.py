"""The YAML options, their schema, and the code that turns Hydra's config into typed values.

Read `schema` and `job` for what the rest of Ropeway gets, `composer` for how it is made, and
`build` for how a `_target_` is then called. The other modules fall into four groups:

- The command line: `flags`, `overrides` and `sweeping`.
- The steps of composing: `draft`, `inherited`, `advice`, `stages` and `resolvers`.
- Hydra itself: `hydra_internals`, which alone uses its private API, `hydra_settings` and
  `mistakes`.
- Secrets: `hiding` finds them in a config, and `credentials` keeps them out of what is stored.

May import only `ropeway`'s small shared modules, such as `errors` and `ranges`, and neither JAX nor
MLflow. The one exception is `advice`, which loads what it needs to look at the data. No other
package may import Hydra or OmegaConf.
"""
