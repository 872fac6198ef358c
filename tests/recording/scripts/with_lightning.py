import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from pictures import SPOILT, Late, Points, digest, network
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self.network(batch["x"]), batch["labels"])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cross_entropy(self.network(batch["x"]), batch["labels"]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


lightning.seed_everything(0, workers=True)
data, model = Points(spoilt=SPOILT), Classifier()
trainer = lightning.Trainer(
    max_epochs=4, accumulate_grad_batches=2, gradient_clip_val=50, logger=CSVLogger("logs")
)
loader = DataLoader(data, 8, sampler=Late(data), num_workers=2)
trainer.fit(model, loader, DataLoader(Points(64), 32))
print(digest(model))
