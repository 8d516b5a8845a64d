"""From the user's data to splits and batches. Start with `loading`, which joins the first steps.

| Step | Modules |
|---|---|
| Read | `readers` return a `source`, which `joining` may make one set of examples |
| Split | `splitting` cuts the `splits`, and `debugging` shrinks them |
| Encode | `fitting` fits the `fields` to the training split. `refusing` passes their errors on |
| Batch | `order` and `augmentation`, with `seeding`; for texts, `trimming` or `packing` |
| Keep scores honest | `leaks`, and `seen` for examples that a model has met |
| Compare | `rivals` and `words` fit simpler models |

It may import `conf`, `system` and `reports`, and nothing of `tasks`, `training` or `tracking`. Only
`loading`, `fitting`, `debugging` and `readers` see the config.
"""
