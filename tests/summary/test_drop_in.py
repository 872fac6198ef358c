"""The writer in the place of torch's or tensorboardX's, under other libraries."""

import numpy as np
import pytest
import torch
import torch.utils.tensorboard
from torch import nn

from glassrun.summary import SummaryWriter, compare_runs, read_events, read_scalars


def test_lightnings_logger_saves_hyperparameters_and_curves(tmp_path, monkeypatch):
    lightning = pytest.importorskip("lightning")
    monkeypatch.setattr(torch.utils.tensorboard, "SummaryWriter", SummaryWriter)

    class Model(lightning.LightningModule):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch, number):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.rate)

    for rate in (0.5, 0.25):
        logger = lightning.pytorch.loggers.TensorBoardLogger(tmp_path)
        options = {"max_steps": 5, "log_every_n_steps": 1, "enable_checkpointing": False}
        trainer = lightning.Trainer(logger=logger, accelerator="cpu", **options)
        trainer.fit(Model(rate), torch.utils.data.DataLoader(torch.randn(40, 3), 4))
        assert isinstance(logger.experiment, SummaryWriter)
    runs = compare_runs(tmp_path).values()
    assert [(run.hparams, run.metrics["loss"].last_step) for run in runs] == [
        ({"rate": 0.5}, 4),
        ({"rate": 0.25}, 4),
    ]


def test_hugging_faces_callback_logs_its_arguments_and_curves(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    options = {"max_steps": 3, "logging_steps": 1, "report_to": [], "save_strategy": "no"}
    callback = transformers.integrations.TensorBoardCallback(SummaryWriter(tmp_path / "logs"))
    transformers.Trainer(
        Model(3, 1),
        transformers.TrainingArguments(str(tmp_path / "out"), use_cpu=True, **options),
        train_dataset=[{"x": row} for row in torch.randn(32, 3)],
        callbacks=[callback],
    ).train()
    assert read_scalars(tmp_path / "logs")["."]["train/loss"].steps.tolist() == [1, 2, 3]
    assert any("max_steps" in str(one.value) for one in read_events(tmp_path / "logs", "args*"))


def test_the_file_writer_takes_messages_that_torch_made(tmp_path):
    from torch.utils.tensorboard.summary import scalar

    with SummaryWriter(tmp_path) as writer:
        writer.file_writer.add_summary(scalar("loss", 2.5), 7, walltime=100)
        assert writer.all_writers[str(tmp_path)].get_logdir() == str(tmp_path)
    (event,) = read_events(tmp_path)
    assert (event.tag, event.step, event.value, event.wall_time) == ("loss", 7, 2.5, 100)


def test_tensorboardxs_own_arguments(tmp_path):
    pictures = [torch.full((3, 4, 5), shade) for shade in (0.0, 1.0)]
    for folder, writes in (("kept", True), ("dropped", False)):
        with SummaryWriter(logdir=tmp_path / folder, write_to_disk=writes) as writer:
            writer.add_hparams({"rate": 0.5}, {"score": 1}, name="first")
            writer.add_images("listed", pictures, dataformats="CHW")
            writer.add_images("stacked", torch.stack(pictures))
            writer.add_embedding(np.eye(3))
            assert writer.logdir == str(tmp_path / folder)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
    assert "score" in read_scalars(tmp_path / "kept")["first"]
    listed, stacked = read_events(tmp_path / "kept", ["listed", "stacked"])
    assert np.array_equal(listed.value, stacked.value)
    with pytest.raises(TypeError, match="comet_config"):
        SummaryWriter(tmp_path, comet_config={})
