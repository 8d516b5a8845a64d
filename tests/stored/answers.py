"""Asks a stored model about new examples, in the same way for a release and for the tests."""

import sys
from unittest import mock

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
from PIL import Image


def examples(path):
    """Returns what `input=PATH` names, in the form that a served model takes."""
    if path.is_dir():
        return np.array([file.read_bytes() for file in sorted(path.iterdir())], object)
    if path.suffix == ".npy":
        return np.load(path)
    if path.name == "new_table.csv":  # the first release's models take a table's numbers
        return np.loadtxt(path, delimiter=",", skiprows=1)
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def served(uri, store):
    """Returns the MLflow model at this URI of a store."""
    with (
        mock.patch.dict("os.environ", MLFLOW_TRACKING_URI=store),
        mock.patch.object(sys, "path", [*sys.path]),  # MLflow adds the model's code
    ):
        return mlflow.pyfunc.load_model(uri)


def masks(folder):
    """Returns the pixels of each mask that `pipeline=predict` has written into a folder."""
    return {x.name: np.asarray(Image.open(x)).tolist() for x in sorted(folder.glob("*.png"))}


def last_logits(onnx_file):
    """Returns an exported language model's logits after a window of fixed tokens."""
    session = onnxruntime.InferenceSession(onnx_file)
    (window,) = session.get_inputs()[0].shape[1:]
    tokens = ord("a") + np.arange(window, dtype=np.int32)
    return session.run(["logits"], {"inputs": tokens[None]})[0][0, -1]
