mode: inference  # what to time: inference or training
batch_sizes: null  # a list of batch sizes to time; null is train.batch_size
threads: null  # a list of CPU thread counts to time; null is device.threads
warmup: 5  # untimed steps before the timed ones
steps: 50  # timed steps
trace: false  # log a profiler trace of five more steps
reference:
  device: cpu  # the device to compare with
  devices: 1  # how many devices the reference uses
  precision: fp32
stages:
  benchmark:
    _target_: ropeway.pipelines.stages.benchmark.Benchmark
