"""Models that are built on the meta device, sharded, and recomputed."""

import math
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import toys
from ranks import forks, on_processes
from torch import nn

import glassrun
from glassrun import GlassrunError, Run
from glassrun._torch.distributed.parallel import Forward


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again = nn.Linear(4, 4), nn.Linear(4, 4)
        self.again.weight = self.first.weight
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)) for _ in "abc")
        )
        self.head, self.gain = nn.Linear(4, 3), nn.Parameter(torch.empty(1))
        self.register_buffer("offset", torch.empty(4), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.gain, 2)
        nn.init.constant_(self.offset, 0.5)
        nn.init.zeros_(self.blocks[1][0].bias)

    def forward(self, x):
        return self.head(self.blocks(self.again(self.first(x + self.offset)))) * self.gain


def on_meta():
    with torch.device("meta"):
        return Deep()


def adapted():
    model = on_meta().requires_grad_(False)
    model.head.requires_grad_(True)
    return model


def trainer(run_dir, model=on_meta, **options):
    optimizer = {"optimizer": lambda m: torch.optim.SGD(m.parameters(), 0.05, momentum=0.9)}
    return toys.trainer(run_dir, model, parallel="fsdp", ema=0.9, **optimizer | options)


def test_a_model_on_meta_is_initialised_by_its_own_methods(tmp_path):
    (step,) = trainer(tmp_path, steps=1, schedule=lambda _: 0.0).iterate()
    model = step.model
    assert model.again.weight is model.first.weight and model.gain == 2
    assert model.offset.tolist() == [0.5] * 4 and not model.blocks[1][0].bias.any()
    assert not torch.equal(model.blocks[0][0].weight, model.blocks[2][0].weight)
    x = torch.ones(2, 4)
    toys.assert_identical(Run(tmp_path).load(on_meta)(x), model(x))


def test_a_weight_that_nothing_initialises_is_named(tmp_path):
    def net():
        model = on_meta()
        model.extra = nn.Parameter(torch.randn(3, device="meta"))
        return model

    with pytest.raises(GlassrunError, match=r"nothing gives a value to \['extra'\]"):
        trainer(tmp_path, net).run()


def test_a_hugging_face_model_on_meta_trains(tmp_path):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=5, num_hidden_layers=2, **shape)

    def net():
        with torch.device("meta"):
            return transformers.LlamaForCausalLM(config)

    def loss(model, batch):
        return model(input_ids=batch["ids"], labels=batch["ids"], use_cache=False)

    data = glassrun.InputReader({"ids": torch.arange(5).repeat(4, 2)}, batch_size=4)
    steps = trainer(tmp_path, net, loss=loss, data=data, steps=20, recompute=True).iterate()
    first, *_, last = [step.metrics["loss"] for step in steps]
    assert first == pytest.approx(math.log(5), abs=0.1) and last < first / 2


def sharded_attempts(rank, folder, steps):
    gathered = []

    def look(step):
        if rank == 1 and step.number == 2:  # One process alone may look.
            gathered.append(list(step.model.head.weight.shape))

    hooks = {"rate": lambda step: step.rates, "look": look}
    with mock.patch.object(Forward, "_unshard", autospec=True, side_effect=Forward._unshard) as spy:
        trainer(folder / "sharded", steps=steps, hooks=hooks).run()
    options = {"warm_start": folder / "alone", "save_frozen": False, "recompute": True}
    trainer(folder / "adapted", adapted, steps=steps, **options).run()
    return spy.call_count, gathered


@forks
def test_shards_are_saved_apart_and_read_by_any_number_of_processes(tmp_path):
    trainer(tmp_path / "alone").run()
    trainer(tmp_path / "adapted alone", adapted, warm_start=tmp_path / "alone").run()
    assert on_processes(2, sharded_attempts, tmp_path, 4) == [(1, []), (1, [[3, 4]])]
    files = {path.name for path in Run(tmp_path / "sharded").checkpoint().glob("model.*")}
    assert files == {f"model.0000{rank}-of-00002.safetensors" for rank in (0, 1)}
    assert on_processes(4, sharded_attempts, tmp_path, 10) == [(0, [])] * 4
    for ours, alone in (("sharded", "alone"), ("adapted", "adapted alone")):
        models = [Run(tmp_path / name).load(on_meta).state_dict() for name in (ours, alone)]
        torch.testing.assert_close(*models)
    assert "first.weight" not in toys.weights(tmp_path / "adapted")
    assert (
        glassrun.average_checkpoints(Run(tmp_path / "sharded"))
        .joinpath("model.safetensors")
        .exists()
    )


def reset_head(step):
    if step.number == 3:
        for weight in step.model.head.parameters():
            step.optimizers[0].state.pop(weight)
        step.optimizers[0].param_groups[0]["params"][-1].data.add_(1)


def with_hooks_on_the_optimizer(rank, run_dir):
    def sample(step):
        if rank == 0:
            step.model(torch.ones(1, 4))

    trainer(run_dir, hooks={"reset": reset_head, "sample": sample}).run()


@forks
def test_a_hook_finds_the_gathered_weights_in_the_optimizer(tmp_path):
    on_processes(2, with_hooks_on_the_optimizer, tmp_path / "sharded")
    with_hooks_on_the_optimizer(0, tmp_path / "alone")
    torch.testing.assert_close(toys.weights(tmp_path / "sharded"), toys.weights(tmp_path / "alone"))


def test_recomputing_keeps_fewer_activations_and_changes_nothing(tmp_path):
    def net():
        block = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Tanh()]
        return nn.Sequential(nn.Sequential(*block), nn.Linear(4, 3))

    kept = {True: [], False: []}
    for recompute, tensors in kept.items():

        def loss(model, batch, keep=tensors.append):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: keep(t) or t, lambda t: t):
                return toys.loss(model, batch)

        toys.trainer(tmp_path / str(recompute), net, loss, recompute=recompute).run()
    assert len(kept[True]) < len(kept[False]) * 0.7
    toys.assert_identical(toys.weights(tmp_path / "True"), toys.weights(tmp_path / "False"))


def growth_while_training(rank, folder):
    def train(blocks):
        def net():
            with torch.device("meta"):
                return nn.Sequential(*(nn.Linear(768, 768, bias=False) for _ in range(blocks)))

        glassrun.Trainer(
            net,
            lambda model, batch: model(batch["x"]).square().mean(),
            glassrun.InputReader({"x": torch.ones(4, 768)}, batch_size=4),
            run_dir=folder / str(blocks),
            steps=2,
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.01),
            parallel="fsdp",
            device="cpu",
        ).run()

    def kilobytes(name):
        return int(Path("/proc/self/status").read_text().partition(name)[2].split()[0])

    train(2)  # What is imported on the way does not count.
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = kilobytes("VmRSS:")
    train(64)
    return (kilobytes("VmHWM:") - before) * 1024 / (64 * 768 * 768 * 4)


@forks
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.slow
def test_none_of_four_processes_grows_by_the_size_of_the_weights(spawn, tmp_path):
    # Forked from here, they would fill the gaps that earlier tests have left in the heap.
    script = """
import pathlib, runpy, sys, torch._dynamo, torch.distributed.fsdp, ranks
job = runpy.run_path(sys.argv[1])["growth_while_training"]
print(max(ranks.on_processes(4, job, pathlib.Path(sys.argv[2]))))
"""
    out, err = spawn("-c", script, __file__, tmp_path, cwd=Path(__file__).parents[1]).communicate()
    # On PyTorch 2.9, Gloo prints lines of its own first.
    assert float(out.splitlines()[-1]) < 1, err
