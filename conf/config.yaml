# Settings that every option of a group shares stand here; an option's own stand in its file.
defaults:
  - _self_
  - dataset: digits
  - task: auto
  - model: lenet5
  - optimizer: momentum
  - schedule: constant
  - device: auto
  - parallel: single
  - pipeline: train
  - sweep: grid
  - launcher: local
  - tracking: local
  - experiment: null

seed: 0  # initial weights, batch order and dropout; never the splits
from_run: null  # a run's id, a unique prefix of it, its name, latest or best
input: null  # what pipeline=predict reads: images, a table or an array
legacy: []  # behaviours of the first release, which its stored runs keep
vars: {}  # your own values, for other settings to refer to as ${vars.NAME}

train:
  epochs: 20
  steps: null  # when set, it replaces epochs
  batch_size: 32  # global: the devices share it
  accumulate: 1  # take each batch in this many microbatches, one after the other, to save memory
  precision: fp32  # fp32, tf32 (on NVIDIA cards), bf16, or fp16 with a dynamic loss scale
  sync_batch_norm: true  # false takes statistics on each device: quicker, and another experiment
  label_smoothing: 0.0
  class_weights: null  # in the loss: balanced, or a list with one for each class
  sampling: shuffled  # or balanced, which draws every class equally often
  ema: null  # the decay of an average of the weights, which is then validated and kept
  monitor: null  # a metric of the task, or a name under metrics; null is the task's first
  patience: null  # stop after this many validations without improvement
  min_delta: 0.0  # a smaller gain does not reset the patience
  validate_every: null  # steps; null means after each epoch
  validate_first: false  # also validate the weights that training starts from, as step 0
  log_every: 10  # steps that one point of train/loss averages
  log_grad_norm: true  # log train/grad_norm, the gradient's global norm before any clipping
  checkpoint_every: null  # steps
  checkpoint_seconds: 60  # also this often, on a signal, and at the end
  checkpoints_kept: 3  # each holds the best weights so far too
  deterministic: false  # ask GPUs and NPUs for slower kernels that give the same bits every time

dataset:
  limit: null  # train on this many examples at most, stratified
  val_fraction: 0.1  # of the training data; 0 means no validation
  test_fraction: 0.2  # used only where the data has no test split
  split_seed: 0
  folds: null  # for cross-validation, cut the data into this many parts
  fold: null  # the part that is held out, from 0
  image_size: null  # resize to a side, or to [height, width]
  mean: null  # of inputs scaled to [0, 1], one or one a channel; null measures the training split
  std: null
  normalize: null  # false passes the inputs on unchanged, in their own type
  input_kind: null  # image has a mean for each channel, features one for each; null asks the reader
  skip_unreadable: false  # leave out image files that cannot be read

augment:  # training batches, in this order
  crop: 0  # shift by up to this many pixels
  flip: false  # mirror left and right, half of the time
  rotate: 0  # by up to this many degrees
  jitter: 0  # brightness, contrast and saturation, by up to this share
  cutout: 0  # blank a square with this side
  own: {}  # name: {_target_: a function of (inputs, random)}
  mixup: 0  # blend pairs of examples and their labels; the Beta distribution's alpha

model:
  pretrained: null  # true, a Hugging Face name, a folder, a .safetensors file, or a RUN
  usual_weights: null  # what pretrained=true means for this model
  freeze: null  # patterns of layers, such as [body], whose parameters and statistics stay
  lr_scale: null  # patterns and their shares of optimizer.lr, such as {body: 0.1}
  lora:
    rank: null  # train only adapters of this rank, added to the linear layers
    alpha: null  # an adapter's output is scaled by alpha / rank; null is the rank
    layers: ["*"]  # patterns of the linear layers that get one, such as ["*.query", "*.value"]

optimizer:
  weight_decay: 0.0  # on kernels, not on biases or norm scales
  clip_norm: null  # the largest global norm of the gradient

schedule:
  warmup_steps: 0  # a linear rise to optimizer.lr
  horizon: null  # steps that the schedule spans; null is the whole run

objective:
  _target_: optax.softmax_cross_entropy  # of a classification: (logits, targets) -> one loss an example

metrics: {}  # name: {_target_: a function of (labels, predictions), best: max or min}
callbacks: {}  # name: {_target_: a class whose instances are called with each training event}

debug:
  quick: false  # take a few steps of every phase, and store nothing
  overfit: false  # train and validate on one batch, without augmentation
  nans: false  # check every step, and name the layer that first gives a NaN or an infinity

device:
  fallback: null  # devices to try in order, where the hardware of this one is absent
  threads: null  # CPU threads; null leaves it to the back end
  native: true  # on an x86 CPU, use oneDNN and Ropeway's own kernels; false uses XLA's

parallel:
  shard_state: false  # each device holds only a shard of the training state, as with parallel=fsdp
  host_index: null  # this host's, from 0
  coordinator: null  # host 0, as HOST:PORT; the next port is used too
  timeout: 120  # seconds for all hosts to join, and of silence before one counts as lost

pipeline:
  dry_run: false  # check everything, and print what would run, what would be reused, and why
  allow_fallback: true  # false ignores device.fallback
  from_run_replaces: null  # of several stages, the one for which from_run=RUN stands in
  winner_only: false  # of a stage: in a sweep of pipelines, only the best trial runs it and those after it

sweep:
  workers: null  # jobs side by side; null is as many as the cores, accelerators and memory allow
  rerun: false  # run even the trials and stages that have finished before

launcher:
  remote: false  # whether its workers are a cluster's, where no device falls back unasked
  retries: 0  # how often a trial whose worker died or was pre-empted goes on from its checkpoint

tracking:
  experiment: null  # null is MLFLOW_EXPERIMENT_NAME, or else ropeway
  run_name: null  # null names the run by what was overridden
  tags: null  # name: value, or a list of names; every run of the command gets them
  note: null  # the run's description in MLflow
  system_metrics: ${oc.env:MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING,false}  # log the use of CPUs, memory, disk, network and GPUs
  dir: outputs  # each run's own folder, with its journal, lies here
  git_diff: true  # log uncommitted changes to tracked source files
  wait: 60  # seconds to wait for the store at exit; what is left waits for `sync`
