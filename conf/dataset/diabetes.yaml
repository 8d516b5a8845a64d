# scikit-learn's diabetes regression data: 442 patients with ten measurements each. Needs no download.
_target_: ropeway.pipelines.data.readers.diabetes.load
