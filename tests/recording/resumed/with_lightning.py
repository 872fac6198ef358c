"""Lightning restores the optimizer and the scheduler, and leaves the generators to the script."""

import argparse
import os
import signal
from pathlib import Path

import lightning
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--forget", nargs="*", default=[])
parser.add_argument("--save-at", type=int, default=16)
parser.add_argument("--kill-at", type=int)
parser.add_argument("--steps", type=int, default=36)
parser.add_argument("--dropout", type=float, default=0.2)
parser.add_argument("--data", default="sequential")
options = parser.parse_args()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(options.dropout), nn.Linear(16, 1))
        self.random_state = None

    def training_step(self, inputs):
        return (self.layers(inputs) - inputs[:, :1]).square().mean()

    def validation_step(self, inputs):
        self.layers(inputs)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        return [optimizer], [scheduler]

    def on_train_epoch_start(self):
        if "torch" not in options.forget:
            torch.manual_seed(self.current_epoch)

    def on_load_checkpoint(self, checkpoint):
        if "optimizer" in options.forget:
            checkpoint["optimizer_states"][0]["state"] = {}
        if "scheduler" in options.forget:
            checkpoint["lr_schedulers"] = []

    def on_train_batch_end(self, *_):
        if self.global_step == options.save_at and options.save_at % 8:
            self.trainer.save_checkpoint("last.ckpt")
        if self.global_step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


lightning.seed_everything(0)
inputs = torch.randn(64, 4)
saving = lightning.pytorch.callbacks.ModelCheckpoint(".", "last", every_n_epochs=2)
trainer = lightning.Trainer(
    max_steps=options.steps,
    accelerator="cpu",
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
    enable_checkpointing=not options.save_at % 8,
    callbacks=[] if options.save_at % 8 else [saving],
)
trainer.fit(
    Module(),
    torch.utils.data.DataLoader(inputs, 8, shuffle=options.data == "shuffled"),
    torch.utils.data.DataLoader(inputs, 32),
    ckpt_path="last.ckpt" if Path("last.ckpt").exists() else None,
)
print(trainer.model.layers[0].weight.sum().item())
