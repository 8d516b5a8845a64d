# Generated data: a random pattern for each class, plus noise.
_target_: ropeway.pipelines.data.readers.synthetic.generate
shape: [32, 32, 1]  # the shape of one example
classes: 10
train_size: 1024
test_size: 256
labels: index  # the label format: index or one_hot
fill: null  # set every input to this constant; null uses the noisy patterns
label: null  # give every example this class; null cycles through the classes
