import contextlib
import copy
import shutil
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from glassrun import GlassrunError, GlassrunWarning, ProbeSummaries, capture, probe
from glassrun._probes.views import heat_map


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return probe("inner", self.linear(x)).tanh()


class Net(nn.Module):
    """Applies its cell twice, in one of several styles that all give the same values."""

    def __init__(self, style="loop"):
        super().__init__()
        self.cell, self.style = Cell(), style

    def forward(self, x):
        if self.style == "while_loop":
            start = (torch.tensor(0), x)
            x = torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, self.cell(x)), start)[1]
        for _ in range(0 if self.style == "while_loop" else 2):
            if self.style == "cond":
                x = torch.cond(x.sum() < 1e6, lambda x: self.cell(x), lambda x: -x, (x,))
            elif self.style == "checkpoint":
                x = checkpoint(self.cell, x, use_reentrant=False)
            else:
                x = self.cell(x)
        return probe("last", x)


def by_hand(net, x):
    first = net.cell.linear(x)
    second = net.cell.linear(first.tanh())
    return [first, second], list(torch.autograd.grad(second.tanh().sum(), [first, second]))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("style", ["loop", "checkpoint", "cond", "while_loop"])
def test_each_run_of_a_line_gives_one_value_and_its_gradient(style, backend):
    if style == "while_loop" and backend and torch.__version__ < "2.10":
        pytest.skip("this PyTorch cannot compile the gradient of a while_loop")
    net, x = Net(style), torch.randn(2, 3, requires_grad=True)
    values, gradients = by_hand(net, x)
    run = torch.compile(net, backend=backend, fullgraph=True) if backend else net
    with capture(net, "*inner", "last", "cell", gradients=True) as seen:
        run(x).sum().backward()
    assert set(seen) == {"cell.inner", "cell", "last"}
    torch.testing.assert_close(seen["cell.inner"], values)
    torch.testing.assert_close(seen.stack("cell"), torch.stack(values).tanh())
    torch.testing.assert_close(seen.gradients["cell.inner"], gradients)


@pytest.mark.parametrize("style", ["cond", "while_loop"])
def test_compiled_control_flow_is_seen_without_gradients(style):
    net, x = Net(style), torch.randn(2, 3)
    with torch.no_grad(), capture(net, "cell.inner") as seen:
        torch.compile(net, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(seen["cell.inner"], by_hand(net, x)[0])


def test_a_model_compiled_beforehand_recompiles_once_for_all_patterns():
    net, x = Net(), torch.randn(2, 3)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(net, backend=counter, fullgraph=True)
    compiled(x)
    assert "glassrun" not in counter.graphs[0].code
    for pattern in ["cell.inner", "cell.linear"] * 6:
        with capture(compiled, pattern) as seen:
            compiled(x)
        compiled(x)
        torch.testing.assert_close(seen[pattern], by_hand(net, x)[0])
    assert counter.frame_count == 2


@pytest.mark.parametrize("how", ["wrapper", "in place", "function"])
def test_a_compiled_model_without_probes_shows_its_submodules(how):
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(3, 3), nn.ReLU())

        def forward(self, x):
            return self.layers(x)

    net, x, options = Plain(), torch.randn(2, 3), {"backend": "eager", "fullgraph": True}
    if how == "in place":
        net.compile(**options)
        run = net
    else:
        run = torch.compile(net if how == "wrapper" else lambda x: net(x), **options)
    run(x)
    with capture(net, "layers.0") as seen:
        run(x)
    torch.testing.assert_close(seen["layers.0"], [net.layers[0](x)])


def test_layers_compiled_one_by_one_keep_their_own_names():
    net, x = nn.Sequential(*[Cell() for _ in range(12)]), torch.randn(2, 3, requires_grad=True)
    with capture(net, "*.inner") as expected:
        net(x)
    for layer in net:
        layer.compile(backend="eager", fullgraph=True)
    with capture(net, "*.inner") as seen:
        net(x)
    assert len(seen) == 12
    torch.testing.assert_close(dict(seen), dict(expected))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.slow
def test_inductor_keeps_the_values_and_their_order():
    def branches(x):
        parts = [probe("part", x.repeat(size, 1).sin() + size) for size in (1, 300, 2, 200)]
        return sum(part.cos().sum() for part in reversed(parts))

    x = torch.randn(2, 3)
    with capture(None) as expected:
        branches(x)
    with capture(None) as seen:
        torch.compile(branches, fullgraph=True)(x)
    torch.testing.assert_close(seen["part"], expected["part"])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hugging_face_model_shows_tuples_and_dicts(compiled):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).eval()
    tokens = torch.randint(9, (2, 5))
    run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    with capture(model, "bert", "*.attention.self") as seen:
        run(tokens)
    expected = model.bert(tokens).last_hidden_state
    torch.testing.assert_close(seen["bert"][0]["last_hidden_state"], expected)
    assert seen.stack("bert.encoder.layer.0.attention.self")[0].shape == (1, 2, 5, 8)


def test_later_in_place_writes_alter_neither_value_nor_gradient():
    net, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True)), torch.randn(2, 5, 3)
    with capture(net, "0", gradients=True) as seen:
        net(x).sum().backward()
    assert torch.equal(seen["0"][0], net[0](x))
    assert torch.equal(seen.gradients["0"][0], (net[0](x) > 0).float())


def test_a_probed_parameter_gets_each_steps_own_gradient():
    weight = nn.Parameter(torch.ones(1))
    with capture(None, gradients=True) as seen:
        for scale in (2, 3):
            (probe("weight", weight) * scale).backward()
        probe("weight", weight)
    assert seen.gradients["weight"] == [2, 3, None]
    assert not weight._backward_hooks


def test_captures_nest_and_name_from_their_own_model():
    net, x = Net(), torch.randn(2, 3)
    with capture(net, "cell.inner") as outer:
        with capture(net.cell, "inner") as inner:
            net(x)
        net(x)
    assert (len(inner["inner"]), len(outer["cell.inner"])) == (2, 4)


def test_threads_do_not_see_each_other():
    net, barrier, results = Net(), threading.Barrier(3, timeout=60), {}

    def watch(rows):
        with capture(net, "cell.inner") as results[rows]:
            barrier.wait()
            net(torch.zeros(rows, 3))
            barrier.wait()

    threads = [threading.Thread(target=watch, args=(rows,)) for rows in (1, 2)]
    for thread in threads:
        thread.start()
    barrier.wait()
    net(torch.zeros(7, 3))
    barrier.wait()
    for thread in threads:
        thread.join()
    assert [results[rows].stack("cell.inner").shape for rows in (1, 2)] == [(2, 1, 3), (2, 2, 3)]


def test_watched_training_ends_with_identical_weights():
    def train(net):
        torch.manual_seed(1)
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            net(torch.randn(4, 3)).square().mean().backward()
            optimizer.step()
        return net.state_dict()

    net = nn.Sequential(Net(), nn.Dropout(), nn.BatchNorm1d(3), Net("checkpoint"))
    unwatched = train(copy.deepcopy(net))
    with capture(net, gradients=True):
        watched = train(net)
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_no_trace_of_probes_even_while_watched(strict):
    if strict and torch.__version__ < "2.10":
        pytest.skip("this PyTorch refuses a strict export inside a capture")
    net, x = Net(), torch.randn(2, 3)
    unwatched = torch.export.export(net, (x,), strict=strict).graph_module.code
    with capture(net) as seen:
        watched = torch.export.export(net, (x,), strict=strict).graph_module.code
    assert "glassrun" not in unwatched + watched
    assert not seen


def test_the_model_is_left_as_it_was_even_after_an_error():
    net = Net()
    before = [set(vars(module)) for module in net.modules()]
    with pytest.raises(RuntimeError, match="shapes"), capture(net):
        net(torch.zeros(2, 4))
    assert [set(vars(module)) for module in net.modules()] == before
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in net.modules())


def test_a_copy_made_while_watching_is_not_mistaken_for_the_model():
    net, x = Net(), torch.randn(2, 3)
    with capture(net, "cell") as seen:
        twin = copy.deepcopy(net)
        nn.init.zeros_(twin.cell.linear.weight)
        assert not torch.equal(twin(x), net(x))
    assert len(seen["cell"]) == 2


@pytest.mark.parametrize("pattern", ["cell.iner", "inner"])
def test_a_pattern_that_matches_nothing_lists_near_names(pattern):
    net = Net()
    with (
        pytest.raises(GlassrunError, match=f"'{pattern}'.*'cell.inner'"),
        capture(net, "last", pattern),
    ):
        net(torch.zeros(2, 3))


def test_a_capture_past_its_limit_says_how_to_narrow_it():
    net = Net()
    with (
        pytest.raises(GlassrunError, match="limit of 1,000 bytes.*cell.inner.*narrower"),
        capture(net, "cell.inner", max_bytes=1000),
    ):
        net(torch.zeros(50, 3))


def test_misuse_is_explained():
    with pytest.raises(GlassrunError, match="Expected a module"), capture("cell.*"):
        pass
    with capture(None) as seen:
        for size in (1, 2):
            probe("growing", torch.zeros(size))
    with pytest.raises(GlassrunError, match="Cannot stack 'growing'"):
        seen.stack("growing")
    with pytest.raises(GlassrunError, match="Did you mean 'growing'"):
        seen["growin"]


@pytest.mark.parametrize("name", ["layers", "layers.0.self_attn.out_proj"])
def test_a_module_that_is_never_called_is_said_to_exist(name):
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 4), 1, enable_nested_tensor=False)
    said = f"'{name}' exists, but was never called"
    with pytest.warns(GlassrunWarning, match=said), capture(net, name) as seen:
        net(torch.ones(3, 2))
    with pytest.raises(GlassrunError, match=said):
        seen[name]


def test_summaries_leave_an_embedding_with_a_largest_norm_as_it_was():
    net = nn.Sequential(nn.Embedding(3, 4, max_norm=0.1))
    before = net[0].weight.clone()
    step = Mock(model=net, batch=torch.arange(3), autocast=contextlib.nullcontext)
    step.loss_function = lambda model, batch: model(batch)
    ProbeSummaries("0")(step)
    assert step.writer.add_scalar.called and torch.equal(net[0].weight, before)


def test_an_outlier_does_not_bleach_a_heat_map():
    def coloured(values):
        pixels = np.asarray(heat_map("x", [values[None]]), int)
        return (np.ptp(pixels, axis=2) > 30).mean()

    values = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    plain = coloured(values)
    values[3, 5] = 300
    assert coloured(values) >= plain > 0.2
