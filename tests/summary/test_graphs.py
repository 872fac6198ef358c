import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from glassrun import GlassrunError
from glassrun.summary import SummaryWriter

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
X = torch.ones(2, 4)


@dataclass
class Output:
    logits: torch.Tensor
    cache: None = None


class Net(nn.Module):
    def __init__(self, layer=None):
        super().__init__()
        self.layer = nn.Linear(4, 4) if layer is None else layer

    def forward(self, x, scale=1.0, mask=None):
        return {"y": self.layer(x) * scale, "mask": mask, "name": "net"}


class TakesBatch(Net):
    def forward(self, batch):
        return Output(self.layer(batch["x"] if isinstance(batch, dict) else sum(batch)))


class Restless(nn.Module):
    """Changes all that it can reach, even in evaluation mode."""

    def __init__(self):
        super().__init__()
        self.norm, self.frozen = nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval()
        self.table = nn.Embedding(3, 4, max_norm=0.1)
        self.calls, self.seen = 0, []
        self.generator = torch.Generator()
        self.norm.register_full_backward_hook(lambda *_: None)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.seen.append(x)
        noise = (
            torch.rand(4)
            + torch.rand(4, generator=self.generator)
            + random.random()
            + np.random.rand()
        )
        return self.frozen(self.norm(x.add_(1))) + noise + self.table(torch.arange(2))


def compiled_in_place():
    model = Net()
    model.compile()
    return model


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (Net, X),
        (Net, [X, 2.0, None]),
        (Net, {"mask": X, "x": X}),
        (TakesBatch, {"x": X, "names": ["a", "b"]}),
        (TakesBatch, [X, X]),
        (lambda: torch.compile(Net()), X),
        (lambda: Net(torch.compile(nn.Linear(4, 4))), X),
        (compiled_in_place, X),
        (lambda: Net(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))), X),
        (lambda: Net(nn.LazyLinear(4)), X),
    ],
)
def test_a_graph_takes_any_model_and_the_inputs_that_it_takes(tmp_path, capsys, build, inputs):
    with SummaryWriter(tmp_path) as writer:
        writer.add_graph(build(), inputs)
    nodes = EventAccumulator(str(tmp_path)).Reload().Graph().node
    assert any(node.op == "aten::linear" and "Linear[layer]" in node.name for node in nodes)
    assert capsys.readouterr().out == ""


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_graph_leaves_the_model_its_inputs_and_the_generators_as_they_were(tmp_path):
    def state():
        modes = [module.training for module in model.modules()]
        gradients = [parameter.grad for parameter in model.parameters()]
        generators = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]
        generators += (model.generator.get_state(),)
        return copy.deepcopy(
            (modes, model.state_dict(), gradients, generators, x, model.calls, len(model.seen))
        )

    model, x = Restless(), X.clone()
    model(x).sum().backward()
    nn.init.ones_(model.table.weight)
    before = state()
    with SummaryWriter(tmp_path) as writer:
        writer.add_graph(model, x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_a_lazy_module_is_still_initialised_by_its_first_real_call(tmp_path):
    model = nn.LazyLinear(3)
    with SummaryWriter(tmp_path) as writer:
        writer.add_graph(model, torch.ones(2, 9))
    assert model(X).shape == (2, 3)


def test_inputs_that_the_model_rejects_are_reported_at_the_call(tmp_path):
    with SummaryWriter(tmp_path) as writer, pytest.raises(GlassrunError, match="2x5 and 4x4"):
        writer.add_graph(Net(), torch.ones(2, 5))
