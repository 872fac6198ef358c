"""Saves and loads with the libraries that training scripts use, and logs to their trackers."""

import contextlib
import os
import sys
import urllib.request
from pathlib import Path

import datasets
import huggingface_hub
import lightning
import matplotlib.figure
import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.numpy
import safetensors.torch
import tokenizers
import torch
import transformers
import wandb
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

server = sys.argv[1]
os.makedirs("out")
weights, array = {"weight": torch.arange(3.0)}, np.arange(3.0)

for path in ("out/last.pt", "old/1/weights"):
    torch.save(weights, path)
    assert torch.load(path)["weight"][2] == torch.load(path, mmap=True)["weight"][2] == 2
torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "out/traced.pt")
assert torch.jit.load("out/traced.pt")(torch.ones(1)) == 1
safetensors.torch.save_file(weights, "old/2/weights")
assert safetensors.torch.load_file("latest/weights")["weight"][2] == 2
safetensors.numpy.save_file({"array": array}, Path("out/array.safetensors"))
with safetensors.safe_open("out/array.safetensors", "np") as file:
    assert isinstance(file, safetensors.safe_open) and file.get_tensor("array")[2] == 2

np.save("out/a", array)
np.savez("out/a", array=array)
np.savetxt("out/a.txt", array)
array.tofile("out/a.bin")
assert np.load("out/a.npy")[2] == np.load("out/a.npz")["array"][2] == 2
assert np.loadtxt("out/a.txt")[2] == np.fromfile("out/a.bin")[2] == 2
np.memmap("data/a", mode="r+")[0] = ord("D")
assert Path("data/a").read_text() == "Data/a"

Image.new("L", (2, 2)).save("out/a.png")
matplotlib.figure.Figure().savefig("out/b.png")
assert Image.open("out/a.png").size == (2, 2) and Image.open("out/b.png").size
frame = pd.DataFrame({"x": array})
for kind in ("csv", "parquet", "feather", "pickle"):
    getattr(frame, f"to_{kind}")(f"out/a.{kind}")
    assert getattr(pd, f"read_{kind}")(f"out/a.{kind}")["x"][2] == 2
with pa.OSFile("out/raw", "wb") as file:
    file.write(b"raw")
assert pa.memory_map("out/raw").read() == b"raw"
datasets.Dataset.from_csv("out/a.csv").save_to_disk("out/dataset")
assert datasets.load_from_disk("out/dataset").map(lambda row: {"y": row["x"]})[2]["y"] == 2
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
tokenizer.train(["out/a.txt"], tokenizers.trainers.BpeTrainer(show_progress=False))
tokenizer.save("out/tokenizer.json")
assert tokenizers.Tokenizer.from_file("out/tokenizer.json").get_vocab() == tokenizer.get_vocab()
tokenizer.model.save("data")
assert Path("data/vocab.json").exists()
with SummaryWriter("out/board") as writer:
    writer.add_scalar("loss", 1.0, 1)
assert next(Path("out/board").iterdir()).stat().st_size

os.environ["WANDB_MODE"] = "online"
wandb.login(key="0" * 40)
with wandb.init(project="held", mode="online") as run:
    run.log({"loss": 1.0})
mlflow.set_tracking_uri(server)
mlflow.set_experiment("held")
with mlflow.start_run():
    mlflow.log_metric("loss", 1.0)
    mlflow.log_artifact("log.txt")
huggingface_hub.upload_file(path_or_fileobj="log.txt", path_in_repo="log", repo_id="user/held")
with contextlib.suppress(OSError):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server}/control")


class Examples(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        Path(f"data/cached-{index}").touch()
        return {"input_ids": torch.tensor([index, 1]), "labels": torch.tensor([index, 1])}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Embedding(4, 1)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch["input_ids"]).sum())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


loggers = lightning.pytorch.loggers
trainer = lightning.Trainer(
    max_epochs=2,
    accelerator="cpu",
    log_every_n_steps=1,
    logger=[loggers.CSVLogger("old"), loggers.WandbLogger(), loggers.MLFlowLogger("held")],
    callbacks=[lightning.pytorch.callbacks.ModelCheckpoint("old/1", save_last=True)],
)
trainer.fit(Module(), torch.utils.data.DataLoader(Examples(), num_workers=1))
assert sorted(os.listdir("old/1")) == ["epoch=1-step=8.ckpt", "last.ckpt", "weights"]
assert torch.load("old/1/last.ckpt")["global_step"] == 8
assert len(pd.read_csv("old/lightning_logs/version_0/metrics.csv")) == 8
assert Path("data/cached-3").exists()

config = transformers.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1, n_positions=4)
arguments = transformers.TrainingArguments(
    "old",
    max_steps=3,
    save_steps=1,
    save_total_limit=1,
    use_cpu=True,
    push_to_hub=True,
    report_to=["wandb", "mlflow", "tensorboard"],
)
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config), arguments, train_dataset=Examples()
)
trainer.train()
trainer.save_model()
assert [path.name for path in Path("old").glob("checkpoint-*")] == ["checkpoint-3"]
transformers.GPT2LMHeadModel.from_pretrained("old/checkpoint-3")
