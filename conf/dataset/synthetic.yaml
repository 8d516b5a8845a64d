# A random pattern for each class, under noise.
_target_: ropeway.pipelines.data.readers.synthetic.generate
shape: [32, 32, 1]  # of one example
classes: 10
train_size: 1024
test_size: 256
labels: index  # or one_hot
fill: null  # give every input this value instead
label: null  # give every example this class instead
