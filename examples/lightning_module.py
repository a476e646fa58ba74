"""Lightning never calls this module itself, yet its nodes are named after it: Autoencoder.encoder.0 and so on."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import tracer

tracer.set_trace_level(1000)


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 4), nn.ReLU())
        self.decoder = nn.Linear(4, 8)
        self.error = nn.MSELoss()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.error(self.decoder(self.encoder(batch)), batch)

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("validation error", self.error(self.decoder(self.encoder(batch)), batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
data = torch.randn(28, 8)
trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, logger=False, enable_checkpointing=False)
trainer.fit(Autoencoder(), DataLoader(data[:16], batch_size=4), DataLoader(data[16:], batch_size=4))
