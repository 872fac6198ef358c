"""One epoch of a convnet under glassrun, Lightning and a bare loop, from command to saved model.

python benchmarks/whole_job.py

All three train the same network on the same 20,000 random 28-pixel pictures, with AdamW at batch
128. glassrun and Lightning keep their default logging, checkpoints and progress.
"""

import statistics
import subprocess
import sys
import tempfile
import time

ROWS, BATCH, TURNS = 20_000, 128, 3


def job(name, folder):
    import torch
    from torch import nn
    from torch.nn.functional import cross_entropy

    x, y = torch.randn(ROWS, 1, 28, 28), torch.randint(10, (ROWS,))
    layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()]
    net = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 10))
    if name == "glassrun":
        import glassrun

        data = glassrun.InputReader({"x": x, "y": y}, batch_size=BATCH)
        loss = lambda model, batch: cross_entropy(model(batch["x"]), batch["y"])  # noqa: E731
        glassrun.Trainer(net, loss, data, run_dir=folder, epochs=1, device="cpu").run()
    elif name == "lightning":
        import lightning

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                self.log("loss", loss := cross_entropy(self.net(batch[0]), batch[1]))
                return loss

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        (module := Module()).net = net
        data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH, True)
        lightning.Trainer(max_epochs=1, default_root_dir=folder, accelerator="cpu").fit(
            module, data
        )
    else:
        optimizer = torch.optim.AdamW(net.parameters())
        for rows in torch.randperm(ROWS).split(BATCH):
            optimizer.zero_grad()
            cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
        torch.save(net.state_dict(), f"{folder}/model.pt")


def seconds(name):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run([sys.executable, __file__, name, folder], check=True, capture_output=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    if sys.argv[1:]:
        job(*sys.argv[1:])
    else:
        names = "bare", "glassrun", "lightning"
        turns = [[seconds(name) for name in names] for _ in range(TURNS)]
        medians = [statistics.median(times) for times in zip(*turns, strict=True)]
        for name, median in zip(names, medians, strict=True):
            print(f"{name}: {median:.1f} s, {median / medians[0]:.2f} times the bare loop")
