import copy
import random
import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from glassrun import GlassrunError
from glassrun.summary import SummaryWriter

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
        self.register_buffer("grown", torch.zeros(1))
        self.rng, self.lock = np.random.default_rng(0), threading.Lock()
        self.hidden = SimpleNamespace(cache=torch.zeros(3))

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.seen.append(x)
        self.grown.resize_(self.calls + 1).fill_(self.calls)
        self.hidden.cache[1:].add_(1)
        self.hidden.cache.mul_(2)
        self.norm.bias.data = self.norm.bias.data + self.rng.random()
        torch.add(self.norm.weight.data, 1, out=self.norm.weight.data)
        self.norm.train()
        self.frozen.bias.requires_grad_(True).sum().backward()
        self.frozen.weight.sum().backward()
        noise = (
            torch.rand(4)
            + torch.rand(4, generator=self.generator)
            + random.random()
            + np.random.rand()
        )
        return self.frozen(self.norm(x.add_(1))) + noise + self.table(torch.arange(2))


class Calls(Net):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self.layer, x)


def slope(layer, x):
    return torch.autograd.grad(layer(x.requires_grad_()).sum(), x)


def attended(layer, x):
    return flex_attention(*[layer(x).detach()[None, None]] * 3)


def drawn(tmp_path, model, inputs):
    with SummaryWriter(tmp_path) as writer:
        writer.add_graph(model, inputs)
    nodes = EventAccumulator(str(tmp_path)).Reload().Graph().node
    by_name = {node.name: node for node in nodes}
    assert len(by_name) == len(nodes)
    return by_name


def upstream(nodes, *names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop().partition(":")[0]) not in found:
            found.add(name)
            waiting += nodes[name].input
    return found


def shapes(node):
    return [[axis.size for axis in one.dim] for one in node.attr["_output_shapes"].list.shape]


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
        (lambda: Net(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))), X),
        (lambda: Calls(lambda f, x: f(x) if x.sum().item() > 0 else x), X),
        (lambda: Calls(lambda f, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (f(x),))), X),
        (lambda: Calls(lambda f, x: checkpoint(f, x, use_reentrant=False)), X),
        (lambda: Calls(lambda f, x: torch.eye(2).to_sparse().mul_(2) @ f(x).mT.T), X),
        (lambda: Calls(lambda f, x: f(x) + torch.vmap(torch.sin)(x)), X),
        (lambda: Calls(slope), X),
        (lambda: Calls(attended), X),
        (lambda: Net().to("meta"), X.to("meta")),
    ],
)
def test_a_graph_takes_any_model_and_the_inputs_that_it_takes(tmp_path, capsys, build, inputs):
    nodes = drawn(tmp_path, build(), inputs)
    used = upstream(nodes, *(name for name in nodes if name.startswith("output/")))
    assert any(nodes[name].op == "aten::linear" and "Linear[layer]" in name for name in used)
    assert any(name.startswith("input/") for name in used)
    assert capsys.readouterr().out == ""
    assert not X.requires_grad


def test_nodes_have_their_modules_their_inputs_and_their_shapes(tmp_path):
    layers = nn.ModuleDict({"a/b": nn.Linear(4, 6, bias=False)})
    model = Calls(lambda layers, x: layers["a/b"](x).split([1, 5], 1)[1].relu().relu())
    model.layer = layers
    found = {name: (node.input, shapes(node)) for name, node in drawn(tmp_path, model, X).items()}
    scope = "Calls/Linear[layer.a_b]"
    assert found == {
        "input/x": ([], [[2, 4]]),
        f"{scope}/weight": ([], [[6, 4]]),
        f"{scope}/linear": (["input/x", f"{scope}/weight"], [[2, 6]]),
        "Calls/split": ([f"{scope}/linear"], [[2, 1], [2, 5]]),
        "Calls/relu": (["Calls/split:1"], [[2, 5]]),
        "Calls/relu_1": (["Calls/relu"], [[2, 5]]),
        "output/y": (["Calls/relu_1"], [[2, 5]]),
    }


def test_a_write_through_a_view_is_an_edge(tmp_path):
    def fill(layer, x):
        result = torch.zeros(3, 2, 4)
        result[0] = layer(x)
        result[1].copy_(x.sin())
        return result

    used = upstream(drawn(tmp_path, Calls(fill), X), "output/y")
    assert {"Calls/Linear[layer]/linear", "Calls/sin"} <= used


def test_a_hugging_face_model_is_drawn_from_its_tokens_to_its_logits(tmp_path):
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=2, n_head=2))
    nodes = drawn(tmp_path, model, BatchEncoding({"input_ids": torch.ones(3, 5).long()}))
    used = upstream(nodes, "output/logits")
    assert shapes(nodes["output/logits"]) == [[3, 5, 11]]
    assert "input/input_ids" in used
    assert any("GPT2Block[h.1]/GPT2MLP[mlp]/" in name for name in used)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_drawn_by_its_operators(tmp_path):
    nodes = drawn(tmp_path, Net(torch.jit.script(nn.Linear(4, 4))), X)
    assert "input/x" in upstream(nodes, "output/y")


def test_no_weight_is_copied_and_no_activation_is_kept(tmp_path):
    def deep(layer, x):
        first = weakref.ref((x := layer(x).relu_()).untyped_storage())
        x = x + 1
        freed.append(first() is None)
        return x @ table

    model, freed = Calls(deep).requires_grad_(False), []
    model.layer = nn.Linear(512, 512).requires_grad_(False)
    model.register_buffer("table", table := torch.ones(512, 512))
    with torch.profiler.profile(profile_memory=True) as profile:
        drawn(tmp_path, model, torch.ones(1, 512))
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < table.nbytes / 10
    assert freed == [True]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("fails", [False, True])
def test_a_graph_leaves_the_model_its_inputs_and_the_generators_as_they_were(tmp_path, fails):
    def state():
        modes = [module.training for module in model.modules()]
        modes += [parameter.requires_grad for parameter in model.parameters()]
        gradients = [parameter.grad for parameter in model.parameters()]
        generators = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]
        generators += (model.generator.get_state(), copy.deepcopy(model.rng).random())
        gradients.append(model.hidden.cache)
        return copy.deepcopy(
            (modes, model.state_dict(), gradients, generators, x, model.calls, len(model.seen))
        )

    model, x = Restless(), X.clone()
    model(x).sum().backward()
    nn.init.ones_(model.table.weight)
    model.frozen.bias.requires_grad_(False).grad = None
    if fails:
        model.register_forward_hook(lambda *_: 1 / 0)
    before = state()
    ending = pytest.raises(GlassrunError, match="by zero") if fails else nullcontext()
    with SummaryWriter(tmp_path) as writer, ending:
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
