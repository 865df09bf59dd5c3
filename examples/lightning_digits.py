"""Decoupled training in Lightning, on scikit-learn's digits. Needs `pip install lightning`.

python examples/lightning_digits.py OUT
"""

import sys

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sg


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        # As an attribute, the network takes its predictors into the optimiser, the checkpoints and DDP.
        self.net = sg.decouple(model, ["1", "3"], example=torch.randn(4, 64), num_classes=10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        with self.net.conditioned_on(y):
            return F.cross_entropy(self(x), y)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        x, y = batch
        self.log("accuracy", (self(x).argmax(1) == y).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)

    def configure_gradient_clipping(self, optimizer: object, gradient_clip_val: float, **_: object) -> None:
        """Apart, so that the predictors' gradients do not shrink the model's step."""
        for module in (self.net.model, self.net.predictors) if gradient_clip_val else ():
            nn.utils.clip_grad_norm_(module.parameters(), gradient_clip_val)


def main(out: str, epochs: int = 5) -> lightning.Trainer:
    torch.manual_seed(0)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    training, held_out = torch.utils.data.random_split(TensorDataset(x.float() / 16, y), [0.8, 0.2])
    trainer = lightning.Trainer(max_epochs=epochs, gradient_clip_val=1.0, default_root_dir=out, logger=False)
    trainer.fit(Classifier(), DataLoader(training, 32, shuffle=True), DataLoader(held_out, 512))
    return trainer


if __name__ == "__main__":
    main(sys.argv[1])
