defaults:
  - random

sampler: tpe
