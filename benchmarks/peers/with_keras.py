"""Hydra, Keras on JAX and MLflow: one epoch, validation, the test, and the model logged."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import fashion
import hydra
import keras
import mlflow
from keras import layers
from mlflow.keras.callback import MlflowCallback
from omegaconf import DictConfig


@hydra.main(".", "config", version_base="1.3")
def main(config: DictConfig) -> None:
    keras.utils.set_random_seed(config.seed)
    train, val, test = ((x[..., None], y) for x, y in fashion.splits(config.limit, side=32))
    model = keras.Sequential(
        [
            keras.Input((32, 32, 1)),
            *(layers.Conv2D(6, 5, use_bias=False), layers.MaxPool2D(), layers.ReLU()),
            *(layers.Conv2D(16, 5, use_bias=False), layers.MaxPool2D(), layers.ReLU()),
            *(
                layers.Flatten(),
                layers.Dense(120, "relu"),
                layers.Dense(84, "relu"),
                layers.Dense(10),
            ),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(config.lr, momentum=0.9), loss, metrics=["accuracy"])
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    mlflow.set_experiment("keras")
    with mlflow.start_run():
        mlflow.log_params(dict(config))
        model.fit(
            *train,
            batch_size=32,
            validation_data=val,
            validation_batch_size=256,
            callbacks=[MlflowCallback()],
            verbose=0,
        )
        scores = model.evaluate(*test, batch_size=256, verbose=0, return_dict=True)
        mlflow.log_metrics({f"test/{name}": score for name, score in scores.items()})
        model.save("model.keras")
        mlflow.log_artifact("model.keras")
    print("accuracy", scores["accuracy"])


if __name__ == "__main__":
    main()
