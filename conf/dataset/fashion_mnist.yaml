_target_: ropeway.pipelines.data.readers.mnist.fashion_mnist
path: null  # a folder with the four IDX files; null uses Debian's dataset-fashion-mnist package, or downloads them once
