import ast
import math
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import forks, on_processes
from torch import nn

import glassrun
from glassrun import GlassrunError, capture
from glassrun._probes.culprit import find_culprit
from glassrun._torch import private

PACKAGE = Path(glassrun.__file__).parent


def private_names(source):
    """The private dotted names under torch that the source imports, reads or spells out."""
    nodes, aliases, names = list(ast.walk(ast.parse(source))), {"torch": "torch"}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                names.add(full := ".".join(filter(None, [getattr(node, "module", ""), alias.name])))
                aliases[alias.asname or alias.name] = full
    for node in nodes:
        text = ""
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            text = node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            text = ".".join(ast.unparse(argument).strip("'") for argument in node.args[:2])
        head, dot, rest = text.partition(".")
        names.add(aliases.get(head, head) + dot + rest)
    return {name for name in names if re.fullmatch(r"torch[\w.]*[.:]_(?!_)[\w.:]+", name)}


@pytest.mark.parametrize(
    "source",
    [
        "torch._foreach_mul_(x, 2)",
        "import torch.distributed as dist; dist._broadcast_coalesced()",
        "from torch.utils import _pytree as trees",
        "from torch._C import Graph",
        "from torch import nn; nn.modules.batchnorm._BatchNorm",
        "importlib.import_module('torch.utils._pytree')",
        "getattr(torch.cpu, '_is_amx_tile_supported')",
    ],
)
def test_the_scan_sees_each_way_in(source):
    assert private_names(source)


def test_private_parts_are_reached_through_one_module():
    sources = {path: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    sources = {k: v for k, v in sources.items() if k.parent != Path(private.__file__).parent}
    found = {
        path: names
        for path, source in sources.items()
        if "torch" in source and (names := private_names(source))
    }
    # It loads before PyTorch, and only recognises the compiler's frames by their names.
    assert list(found) == [PACKAGE / "_recording/harmless/programs.py"]


@pytest.fixture
def without(monkeypatch):
    def remove(owner, name):
        monkeypatch.delattr(owner, name)
        private._find.cache_clear()

    yield remove
    private._find.cache_clear()


def nan_report():
    model, inputs = nn.Linear(2, 1), torch.ones(1, 2)
    return find_culprit(model, inputs, lambda: (model(inputs) * 0).log().sum().backward())


def captured():
    model = nn.Sequential(nn.Identity())
    with capture(model, "0") as seen:
        model(torch.ones(2))
    return seen["0"][0].tolist()


def test_a_lost_part_costs_the_nan_report_and_not_probes(without):
    assert "log produced -inf" in nan_report()
    without(torch._C, "_current_autograd_node")
    assert "The NaN report needs torch._C._current_autograd_node, which PyTorch" in nan_report()
    assert captured() == [1, 1]


def test_a_lost_part_costs_probes_and_not_the_nan_report(without):
    without(torch._C, "_current_graph_task_id")
    with pytest.raises(GlassrunError, match=r"Capturing probes needs .* Use PyTorch 2.9 to 2.\d+"):
        captured()
    assert "log produced -inf" in nan_report()


def test_every_part_is_there_from_the_version_that_it_states():
    for name, part in private._NEEDED.items():
        if torch.__version__ >= part.since:
            assert callable(getattr(private, name))
        else:
            with pytest.raises(GlassrunError, match=f"needs PyTorch {part.since} or later"):
                getattr(private, name)


def test_the_trainer_imports_without_any_private_part(spawn):
    script = """
from glassrun._torch import private
private._find = lambda path: None
import glassrun
print(glassrun.Trainer.__name__, glassrun.probe("x", 1), glassrun.export.__name__)
"""
    out, err = spawn("-c", script).communicate()
    assert out.split() == ["Trainer", "1", "export"], err


@pytest.fixture(params=["private", "public"])
def either_way(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr(private, "_find", lambda path: None)


def test_operations_on_lists_of_tensors(either_way):
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([[1.0]])]
    private.foreach_mul_(tensors, 2.0)
    private.foreach_mul_(tensors, torch.tensor(2.0))
    assert [float(norm) for norm in private.foreach_norm(tensors)] == [20, 4]
    private.foreach_lerp_(tensors, [torch.zeros(2), torch.full((1, 1), 8.0)], 0.25)
    copies = [torch.empty_like(tensor) for tensor in tensors]
    private.foreach_copy_(copies, tensors)
    assert [copy.tolist() for copy in copies] == [[9, 12], [[5]]]
    private.foreach_mul_([], 2.0)
    private.foreach_lerp_([], [], 0.5)
    private.foreach_copy_([], [])
    assert private.foreach_norm([]) == []


@pytest.mark.parametrize("value", [3e38, math.inf, -math.inf, math.nan])
def test_the_finite_check(either_way, value):
    tensors = [torch.ones(3), torch.tensor([2.0, value])]
    assert private.all_finite(tensors) == math.isfinite(value)
    assert tensors[1][0] == 2
    assert private.all_finite([])


def broadcast_either_way(rank, meeting):
    dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
    received = []
    for find in (private._find, lambda path: None):
        private._find = find
        turned = (torch.arange(4.0).view(2, 2) + 10 * rank).T.requires_grad_()
        private.broadcast([turned, count := torch.tensor(7 + rank)])
        received.append((turned.tolist(), int(count)))
    dist.destroy_process_group()
    return received


@forks
def test_broadcast_gives_every_process_the_tensors_of_the_first(tmp_path):
    for received in on_processes(2, broadcast_either_way, (tmp_path / "meet").as_uri()):
        assert received == [([[0, 2], [1, 3]], 7)] * 2
