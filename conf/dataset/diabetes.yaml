# scikit-learn's 442 patients, with ten measurements and an amount to predict. Needs no download.
_target_: ropeway.pipelines.data.readers.diabetes.load
