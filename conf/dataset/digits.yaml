# scikit-learn's 1,797 handwritten 8x8 digits. Needs no download.
_target_: ropeway.pipelines.data.readers.digits.load
