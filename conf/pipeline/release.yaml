# From data to a registered model. With from_run=RUN, it releases those weights.
name: ${tracking.experiment}  # of the registered model
alias: candidate  # which the new version is given
metric: auto  # by which the gate judges; auto is accuracy for classification, or else train.monitor
threshold: auto  # the worst validation score that passes; auto is 0.5 for classification, or else none
beats: champion  # an alias whose holder, if it has one, must be beaten too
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
