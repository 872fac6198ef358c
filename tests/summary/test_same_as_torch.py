"""The same calls through torch's writer and ours decode to the same content."""

import inspect
import io

import numpy as np
import onnx
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.util.tensor_util import make_ndarray
from torch.utils import tensorboard as theirs

from glassrun import summary as ours

random = np.random.default_rng(0)
NORMAL = random.standard_normal(10_000).astype(np.float32)
PIXELS = torch.from_numpy(random.random((10, 3, 40, 60), np.float32))
POINTS = torch.from_numpy(random.random((1, 4, 3)))
SCORES = random.random(500)


def figure():
    drawing = Figure((2, 1))
    drawing.add_subplot().plot([1, 3, 2])
    return drawing


CALLS = {
    "scalar": lambda w: [w.add_scalar("é/x", v, 3, 12.5) for v in (0, 0.1, torch.tensor(2))],
    "scalar as tensor": lambda w: w.add_scalar("x", 0.1, 3, new_style=True),
    "scalars": lambda w: w.add_scalars("a/b", {"c": 1, "d/e": 2}, 3),
    "tensor": lambda w: w.add_tensor("x", PIXELS[0], 3),
    "histogram": lambda w: w.add_histogram("x", torch.from_numpy(NORMAL), 3),
    "histogram of integers": lambda w: w.add_histogram("x", np.arange(-5, 900), 3),
    "histogram of edges": lambda w: w.add_histogram("x", np.array([0, 1e-12, -1e-12 * 1.1]), 3),
    "histogram merged": lambda w: w.add_histogram("x", NORMAL, 3, max_bins=100),
    "histogram by rule": lambda w: w.add_histogram("x", NORMAL, 3, "auto", max_bins=7),
    "histogram by edges": lambda w: w.add_histogram("x", NORMAL, 3, [-1, 0, 2]),
    "raw histogram": lambda w: w.add_histogram_raw("x", 0, 2, 3, 4, 6, [1, 2], [1, 2], 3),
    "image": lambda w: w.add_image("x", PIXELS[0], 3),
    "grey image": lambda w: w.add_image("x", PIXELS[0, 0] > 0.5, 3, dataformats="WH"),
    "bytes image": lambda w: w.add_image("x", (PIXELS[:4, 0] * 255).byte(), 3),
    "images": lambda w: w.add_images("x", PIXELS, 3),
    "few images": lambda w: w.add_images("x", PIXELS[:3, :1].permute(0, 2, 3, 1), 3, None, "NHWC"),
    "boxes": lambda w: w.add_image_with_boxes(
        "x",
        PIXELS[0],
        torch.tensor([[2, 3, 40, 30], [9, 9, 20, 20]]),
        3,
        None,
        2,
        "CHW",
        ["cat", ""],
    ),
    "figure": lambda w: w.add_figure("x", figure(), 3),
    "figures": lambda w: w.add_figure("x", [figure(), figure()], 3),
    "audio": lambda w: w.add_audio("x", np.tanh(NORMAL)[None], 3, 8000),
    "text": lambda w: w.add_text("x", "# é", 3),
    "curve": lambda w: w.add_pr_curve("x", SCORES > 0.3, SCORES[::-1], 3, 500),
    "weighted curve": lambda w: w.add_pr_curve("x", SCORES > 0.3, SCORES**2, 3, 11, SCORES),
    "raw curve": lambda w: w.add_pr_curve_raw("x", *SCORES[:30].reshape(6, 5), 3, 5),
    "layout": lambda w: w.add_custom_scalars({"a": {"b": ["Multiline", ["c", "d"]]}}),
    "lines": lambda w: w.add_custom_scalars_multilinechart(["a", "b"]),
    "margin": lambda w: w.add_custom_scalars_marginchart(["a", "b", "c"], "d", "e"),
    "mesh": lambda w: w.add_mesh(
        "x", POINTS, POINTS * 255, torch.tensor([[[0, 1, 2]]]), {"a": 1}, 3
    ),
    "embedding": lambda w: w.add_embedding(
        POINTS[0].float(), [[1, "a"]] * 4, PIXELS[:4, :, :, :40], 3, "a/b", ["n", "name"]
    ),
}


def decoded_value(value):
    content = getattr(value, value.WhichOneof("value"))
    if value.HasField("image"):
        content = Image.open(io.BytesIO(content.encoded_image_string))
        content = content.size, content.mode, content.tobytes()
    elif value.HasField("histo"):
        # torch begins with an empty bucket, which the Rust loader draws inverted.
        buckets = list(zip(content.bucket_limit, content.bucket, strict=True))
        sums = f"{content.sum:.10g} {content.sum_squares:.10g}"
        content = content.min, content.max, content.num, sums, buckets[buckets[0][1] == 0 :]
    elif value.HasField("tensor"):
        content = content.dtype, make_ndarray(content).tolist()
    return value.tag, value.metadata.plugin_data, content


def decoded(folder):
    found = {}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        name = path.relative_to(folder)
        if path.suffix == ".png":
            found[name] = Image.open(path).tobytes()
        elif "tfevents" not in path.name:
            found[name] = path.read_text()
        else:
            for event in LegacyEventFileLoader(str(path)).Load():
                nodes = GraphDef.FromString(event.graph_def).node
                contents = [*map(decoded_value, event.summary.value), *(n.op for n in nodes)]
                found.setdefault(name.parent, []).extend((event.step, one) for one in contents)
    return found


@pytest.mark.parametrize("name", CALLS)
def test_a_call_decodes_to_the_same_content(tmp_path, name):
    for module in (ours, theirs):
        with module.SummaryWriter(str(tmp_path / module.__name__)) as writer:
            CALLS[name](writer)
    expected = decoded(tmp_path / theirs.__name__)
    assert any(expected.values())
    assert decoded(tmp_path / ours.__name__) == expected


def test_an_onnx_graph_has_the_same_operations_and_no_name_twice(tmp_path):
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [2]) for name in "xy")
    nodes = [
        onnx.helper.make_node("Relu", ["x"], ["h"]),
        onnx.helper.make_node("Elu", ["h"], ["y"], alpha=2.0),
    ]
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [x], [y])), tmp_path / "m.onnx"
    )
    operations = []
    for module in (ours, theirs):
        with module.SummaryWriter(str(tmp_path / module.__name__)) as writer:
            writer.add_onnx_graph(str(tmp_path / "m.onnx"))
        (found,) = decoded(tmp_path / module.__name__).values()
        operations.append([operation for _, operation in found])
    assert operations == [["Variable", "Relu", "Elu"], ["Variable", "Variable", "Relu", "Elu"]]


def test_every_method_has_the_same_arguments_and_defaults():
    def methods(writer):
        return {
            name: [
                (one.name, one.kind, one.default)
                for one in inspect.signature(method).parameters.values()
                if one.kind is not one.KEYWORD_ONLY  # Those are tensorboardX's.
            ]
            for name, method in inspect.getmembers(writer, inspect.isfunction)
            if name == "__init__" or not name.startswith("_")
        }

    assert methods(ours.SummaryWriter) == methods(theirs.SummaryWriter)
