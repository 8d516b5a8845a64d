_target_: ropeway.pipelines.data.readers.mnist.fashion_mnist
path: null  # a folder with the four IDX files; null takes Debian's copy, or downloads them once
