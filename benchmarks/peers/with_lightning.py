"""Hydra, Lightning and MLflow: one epoch, validation, the test, and the best checkpoint logged."""

import fashion
import hydra
import lightning
import torch
from lightning.pytorch.loggers import MLFlowLogger
from omegaconf import DictConfig
from torch.utils.data import DataLoader, TensorDataset
from torch_models import lenet5

Batch = tuple[torch.Tensor, torch.Tensor]


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = lenet5(side=32)

    def _step(self, split: str, batch: Batch) -> torch.Tensor:
        logits = self.network(batch[0])
        loss = torch.nn.functional.cross_entropy(logits, batch[1])
        accuracy = (logits.argmax(1) == batch[1]).float().mean()
        self.log_dict({f"{split}/loss": loss, f"{split}/accuracy": accuracy})
        return loss

    def training_step(self, batch: Batch) -> torch.Tensor:
        return self._step("train", batch)

    def validation_step(self, batch: Batch) -> None:
        self._step("val", batch)

    def test_step(self, batch: Batch) -> None:
        self._step("test", batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.hparams["lr"], momentum=0.9)


@hydra.main(".", "config", version_base="1.3")
def main(config: DictConfig) -> None:
    lightning.seed_everything(config.seed)
    train, val, test = (
        TensorDataset(torch.from_numpy(x[:, None]), torch.from_numpy(y))
        for x, y in fashion.splits(config.limit, side=32)
    )
    logger = MLFlowLogger("lightning", tracking_uri="sqlite:///mlflow.db", log_model=True)
    trainer = lightning.Trainer(max_epochs=1, logger=logger, enable_progress_bar=False)
    model = Classifier(config.lr)
    trainer.fit(model, DataLoader(train, 32, shuffle=True, drop_last=True), DataLoader(val, 256))
    (scores,) = trainer.test(model, DataLoader(test, 256), verbose=False)
    print("accuracy", scores["test/accuracy"])


if __name__ == "__main__":
    main()
