# Settings shared by every option of a config group. An option's own settings are in its file.
defaults:
  - _self_
  - dataset: digits
  - task: auto
  - optimizer: momentum
  - schedule: constant
  - model: auto  # after those two, as a model may bring its own
  - device: auto
  - parallel: single
  - pipeline: train
  - sweep: grid
  - launcher: local
  - tracking: local
  - experiment: null

seed: 0  # seeds the initial weights, batch order, augmentation and dropout; the splits use dataset.split_seed
from_run: null  # an earlier run whose weights and settings to use: its id, a unique prefix of the id, its name, latest or best
input: null  # the path that pipeline=predict or pipeline=embed reads (images, texts, a table or an array), or the file of prompts for pipeline=generate
vars: {}  # your own values, for other settings to refer to as ${vars.NAME}
teachers: {}  # frozen models for your own task, as NAME: a run, a Hugging Face name, a file, initial or average
optimizers: {}  # for a task with several losses, as NAME: the settings in which that loss's optimizer differs from optimizer

train:
  epochs: 20
  steps: null  # the number of training steps; if set, it is used instead of train.epochs
  min_steps: null  # on data so small that train.epochs makes fewer steps than this, train for more epochs; train.epochs on the command line unsets it
  batch_size: 32  # the global batch size, divided among the devices
  accumulate: 1  # gradient accumulation: split each batch into this many microbatches, to save memory
  precision: fp32  # fp32, tf32 (on NVIDIA cards), bf16, or fp16 with dynamic loss scaling
  sync_batch_norm: true  # compute batch norm statistics over the global batch; false computes them per device, which is faster but changes the results
  allow_inexact: false  # true lets devices and microbatches work on their own rows even if the task mixes examples, which changes the results
  label_smoothing: 0.0
  class_weights: null  # class weights in the loss: balanced, or a list with one weight per class
  sampling: shuffled  # shuffled, or balanced, which draws every class equally often
  ema: null  # the decay of an exponential moving average of the weights, which is validated and kept in their place; null is off
  monitor: null  # the validation metric that picks the best weights: one of the task's, or a name under metrics; null is the task's default
  keep: null  # which validated weights to keep: best or last; null is the task's choice, which is best for the built-in ones
  patience: null  # stop early after this many validations without improvement; null never stops early
  min_delta: 0.0  # the gain that a validation must exceed to reset train.patience
  validate_every: null  # steps between validations; null validates after each epoch
  validate_first: false  # also validate the weights that training starts from, as step 0
  remeasure: false  # with model.pretrained=RUN, measure the labels' scale and a dict's means on the new data, in place of those that the run was trained with
  calibration_from: null  # a run whose thresholds, probabilities' calibration or intervals to keep, if there is no validation data; `refit` sets it
  rivals: true  # score scikit-learn's linear model and boosted trees on a table, and a bag of words on a text
  importance: true  # measure on validation data how much each of a table's columns matters
  log_every: 10  # steps between logged values of train/loss; each is the mean over those steps
  log_grad_norm: true  # log train/grad_norm, the gradient's global norm before any clipping
  checkpoint_every: null  # steps between checkpoints, in addition to the timed ones
  checkpoint_seconds: 60  # seconds between checkpoints; one is also saved on a stop signal and at the end
  checkpoints_kept: 3  # how many of the newest checkpoints to keep; each also holds the best weights so far
  deterministic: false  # ask GPUs and NPUs for deterministic kernels, which are slower but give bit-identical results
  data_on_device: null  # keep the training split on the device, and crop, flip and cut out there, which gives the same batches; null does so on a GPU or TPU that has room

dataset:
  limit: null  # train on a stratified sample of at most this many examples; null uses them all
  val_fraction: 0.1  # the fraction of the training data held out for validation; 0 means no validation
  test_fraction: 0.2  # the fraction held out for testing, if the data has no test split; 0 means no test
  split_seed: 0  # seeds the train, validation and test splits
  infer_splits: true  # keep copies and the rows of a repeated id in one split, and split a regular series by time
  join_splits: false  # add the data's own validation and test examples to its training examples, before any split is cut
  pack: null  # put a batch's texts into a few long rows, which gives the same loss without the padding; null does so where the model and the task allow it
  text_length: null  # the most tokens of a text that is an input; null fits the longest in training, up to what the model was made for
  folds: null  # the number of cross-validation folds; null is no cross-validation
  fold: null  # the fold to hold out, counted from 0
  image_size: null  # resize images to this size in pixels: one number for a square, or [height, width]. This and the next two may be a dict, by input
  mean: null  # the mean for standardising inputs, after scaling to [0, 1]: one value, or one per channel; null measures it on the training split
  std: null  # the standard deviation for standardising inputs, given like dataset.mean
  scaling: standard  # how features are measured for standardising: standard takes the mean and the standard deviation, and robust the median and the interquartile range
  normalize: null  # false passes the inputs to the model unchanged, in their own dtype; null is true
  input_kind: null  # image is standardised per channel, features per feature, and tokens not at all; null takes the dataset's kind, or infers it
  skip_unreadable: false  # leave out image files that cannot be read
  reading_threads: 1  # how many threads call a dataset's __getitem__; more than 1 needs it to be thread-safe
  fingerprint: null  # a version of a dataset with __len__ and __getitem__, which is then never read whole; null takes its own, or hashes it

augment:  # applied to training batches, in this order
  crop: 0  # random crop: shift each image by up to this many pixels
  flip: false  # mirror left and right, half of the time
  rotate: 0  # rotate by a random angle of up to this many degrees
  jitter: 0  # vary brightness, contrast and saturation by up to this fraction
  cutout: 0  # blank out a random square of this many pixels a side
  own: {}  # your own augmentations, as NAME: {_target_: a function of (inputs, random)}
  mixup: 0  # the alpha of mixup's Beta distribution, for blending pairs of examples and their labels; 0 is off

model:
  pretrained: null  # the weights to start from: true (model.usual_weights), a Hugging Face name, a folder, a .safetensors file, or a run, named as in from_run
  usual_weights: null  # the weights that model.pretrained=true loads; of a list, those whose tokenizer knows the text best
  freeze: null  # patterns of the layers whose parameters and batch norm statistics are frozen, such as [body]
  lr_scale: null  # multipliers of optimizer.lr by layer pattern, such as {body: 0.1}
  lora:
    rank: null  # add LoRA adapters of this rank to the linear layers, and train only them and any new head; null is no LoRA
    alpha: null  # an adapter's output is scaled by alpha / rank; null is the rank
    layers: ["*"]  # patterns of the linear layers that get an adapter, such as ["*.query", "*.value"]
    tokens: null  # the ids of tokens whose embeddings train too; null is the data's special tokens, if it ends its texts with one that the model does not know as an end
    base_dtype: null  # the type in which a language model's frozen matrices are held: float32, bfloat16 or float16; null is the type that they are stored in

optimizer:
  weight_decay: 0.0  # applies to kernels, not to biases or norm scales
  clip_norm: null  # clip the gradient to this global norm; null is no clipping

schedule:
  warmup_steps: 0  # steps over which the learning rate rises linearly to optimizer.lr
  horizon: null  # the schedule's length in steps, including the warm-up; null is the whole run

objective:
  _target_: optax.softmax_cross_entropy  # the classification loss: (logits, targets) -> one loss per example

metrics: {}  # your own metrics, as NAME: {_target_: a function of (labels, predictions), best: max or min}
callbacks: {}  # your own callbacks, as NAME: {_target_: a class whose instances are called with each training event}

debug:
  quick: false  # take a few steps of every phase, and store nothing
  overfit: false  # train and validate on one batch, without augmentation
  nans: false  # check every step, and name the layer that first gives a NaN or an infinity

device:
  fallback: null  # devices to try, in order, if this one's hardware is absent; null is no fallback
  threads: null  # CPU threads; null leaves it to the back end
  native: true  # on an x86 CPU, use oneDNN and Ropeway's own kernels; false uses XLA's

parallel:
  shard_state: false  # each device holds only a shard of the training state, as with parallel=fsdp
  host_index: null  # this host's index in a multi-host job, from 0; null reads it from Slurm, Open MPI or Ascend's rank table
  coordinator: null  # host 0's address, as HOST:PORT (PORT + 1 is used too); null is detected as for parallel.host_index
  timeout: 120  # seconds to wait for all hosts to join, and before a silent host counts as lost

pipeline:
  dry_run: false  # check everything, and print what would run, what would be reused, and why
  allow_fallback: true  # false ignores device.fallback
  from_run_replaces: null  # in a multi-stage pipeline, the stage to skip if from_run is set; later stages use that run's outputs instead
  winner_only: false  # set on a stage: in a sweep, only the best trial runs that stage and those after it

sweep:
  workers: null  # how many trials or stages run at once; null is as many as the cores, accelerators and memory allow (16 on Slurm)
  rerun: false  # run finished trials and stages again instead of reusing their results

launcher:
  remote: false  # whether the workers run on a cluster; if so, device.fallback is off unless you set it
  retries: 0  # how many times a trial resumes from its checkpoint after its worker dies or is pre-empted; a pre-emption that saves a checkpoint uses up no retry

tracking:
  experiment: null  # the MLflow experiment; null is MLFLOW_EXPERIMENT_NAME, or else ropeway
  run_name: null  # null builds a name from the overrides
  tags: null  # MLflow tags for every run that the command starts: {NAME: VALUE}, or a list of names
  note: null  # the run's description in MLflow
  system_metrics: ${oc.env:MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING,false}  # log the use of CPUs, memory, disk, network and GPUs
  dir: outputs  # holds each run's local folder, including its journal of records to send to MLflow
  git_diff: true  # log a copy of your modules, and the uncommitted changes to the files that the run used
  trust: []  # what to take on trust about a stored run: code (any _target_ in someone else's run), edits (changes to your code that cannot be checked, or that a resume should use), data (it holds nothing that the run trained on)
  wait: 60  # seconds to wait at exit for records to reach MLflow; `sync` delivers the rest later
