import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

is_faulty = "faulty" in sys.argv


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3))

    def training_step(self, batch, number):
        scores = self.layers(batch[0])
        scores = scores.softmax(1) if is_faulty else scores  # loss-input
        self.log("loss", loss := nn.functional.cross_entropy(scores, batch[1]))
        return loss

    def validation_step(self, batch, number):
        self.log("val_loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        return [optimizer], [{"scheduler": cosine, "interval": "step" if is_faulty else "epoch"}]


def loader(count, **options):
    x = torch.randn(count, 6)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 16, **options)


torch.manual_seed(0)
trainer = lightning.Trainer(max_epochs=20, accumulate_grad_batches=2, accelerator="cpu")
trainer.fit(Classifier(), loader(400_000, shuffle=True), loader(100_000))  # scheduler-period
