# Goes from data to a registered model. With from_run=RUN, it skips training and releases that run's weights.
name: ${tracking.experiment}  # the registered model's name
alias: candidate  # the alias that the new version gets
metric: auto  # the validation metric that the gate stage checks; auto is accuracy for classification, or else train.monitor
threshold: auto  # the worst validation score that passes; auto demands a better score than the task's baseline, and at least 0.5 for classification
beats: champion  # if a registered version has this alias, the new model must beat it too
allow_fallback: false
from_run_replaces: train
stages:
  audit:
    use: audit
  train:
    use: train
    after: [audit]
  evaluate:
    use: evaluate
    inputs: {from_run: train.weights}
  parity:
    use: parity
    inputs: {from_run: train.weights}
    operators: none
  gate:
    use: gate
    inputs: {from_run: train.weights}
    after: [evaluate, parity]
    winner_only: true
    name: ${pipeline.name}
    metric: ${pipeline.metric}
    threshold: ${pipeline.threshold}
    beats: ${pipeline.beats}
  export:
    use: export
    inputs: {from_run: train.weights}
    after: [gate]
  register:
    use: register
    inputs: {from_run: train.weights, onnx: export.onnx}
    name: ${pipeline.name}
    alias: ${pipeline.alias}
