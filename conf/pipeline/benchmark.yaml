mode: inference  # or training
batch_sizes: null  # a list; null is train.batch_size
threads: null  # a list; null is device.threads
warmup: 5  # steps before the timed ones
steps: 50
trace: false  # log a profiler trace of five more steps
reference:
  device: cpu
  devices: 1
  precision: fp32
stages:
  benchmark:
    _target_: ropeway.pipelines.stages.benchmark.Benchmark
