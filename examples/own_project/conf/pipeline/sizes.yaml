stages:
  sizes:
    _target_: sizes.Sizes
