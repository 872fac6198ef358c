import json
import shutil
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from quick_runs import FORMULA, people, train
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import glassrun
from glassrun import GlassrunError, Run, Vocabulary, export
from glassrun._data.arrays.arrays import ArraysProblem
from glassrun._serving.export import formats
from glassrun._tasks.text import model_arguments
from glassrun._torch import private
from glassrun._util.names import entries, find

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "max_length": 12, "batch_size": 96}
MODELS = {
    "linear": ("linear", {}),
    "mlp": ("table", {"hidden_sizes": [8]}),
    "table_net": ("table", {"hidden_sizes": [8]}),
    "autoencoder": ("table", {"hidden_sizes": [8], "code_size": 2}),
    "convnet": ("digits", {"widths": [16], "steps": 40, "batch_size": 64}),
    "attention_lm": ("text", {**TEXT, "filter_size": 16, "steps": 60, "learning_rate": 0.02}),
    "lstm_lm": ("text", TEXT),
    "transformer": ("translate", {**TEXT, "filter_size": 16}),
    "dnc": ("copy", {"slots": 2, "steps": 1, "controller": "feedforward", "sharpen_links": False}),
}
# Runs an example with glassrun and PyTorch made unimportable.
ALONE = (
    "import runpy, sys; sys.modules.update(torch=None, glassrun=None); del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def make_problem(name, folder):
    if name == "table":
        return people(folder)
    lines = folder / "lines"
    lines.write_text("".join(" ".join("abcdefgh"[n % 7 :]) + "\n" for n in range(120)))
    text = {"source": lines, "eval_source": lines, "vocabulary": "words"}
    options = {
        "text": text,
        "translate": {**text, "target": lines, "eval_target": lines},
        "copy": {"train_examples": 16, "eval_examples": 4, "max_length": 1},
    }
    return find("problem", name)(**options.get(name, {}))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each model's run, or its export. Both are made once, and the export has no data to read."""
    made = {}

    def get(model, format=None):
        if model == "lstm_lm" and format in ("pt2", "onnx") and torch.__version__ < "2.11":
            pytest.skip("this PyTorch unrolls an LSTM")
        if model not in made:
            folder, (problem, hparams) = tmp_path_factory.mktemp(model), MODELS[model]
            made[model] = train(folder, make_problem(problem, folder), model, **hparams)
        if format is None:
            return made[model]
        folder = made[model].path.parent
        if not (path := folder / f"model.{format}").exists():
            (folder / "data").rename(folder / "away")
            try:
                export(made[model], path)
            finally:
                (folder / "away").rename(folder / "data")
        return path

    return get


def call(path, *inputs):
    if path.suffix == ".pt2":
        outputs = torch.export.load(path).module()(*inputs)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]
    session = onnxruntime.InferenceSession(path)
    feed = {slot.name: one.numpy() for slot, one in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(one) for one in session.run(None, feed)]


def settings_of(path):
    return json.loads(
        onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["glassrun"]
    )


def test_every_shipped_model_is_tested_here():
    models = entries("model").items()
    shipped = {k for k, v in models if v.recipe_class.__module__.startswith("glassrun.")}
    elsewhere = {"pretrained", "pretrained_lm", "pretrained_chat"}  # See tests/recipes.
    assert shipped - MODELS.keys() == elsewhere


@pytest.mark.parametrize("format", ["pt2", "onnx"])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "dnc"])
@pytest.mark.slow
def test_an_export_agrees_with_the_model_on_real_data_at_batch_sizes_1_and_37(
    trained, name, format
):
    run = trained(name)
    model, source = run.load(), run.recipe().reader(run.records("train"), False).source
    for rows in (1, 37):
        batch = source.batch(np.arange(rows))
        key = getattr(run.data.kind, "input_key", None)
        inputs = list(map(torch.tensor, [batch[key]] if key else model_arguments(batch)))
        expected = [model(*inputs), *([model.encode(*inputs)] if name == "autoencoder" else [])]
        found = call(trained(name, format), *inputs)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert str(EXAMPLES.parent).encode() not in trained(name, format).read_bytes()


@pytest.mark.parametrize("name", MODELS)
def test_safetensors_holds_the_weights_and_the_settings_that_rebuild_the_model(trained, name):
    run, path = trained(name), trained(name, "safetensors")
    with safe_open(path, "pt") as file:
        settings = json.loads(file.metadata()["glassrun"])
    recipe = find("model", settings["model"]).recipe_class
    model = recipe(recipe.hparams_class(**settings["hparams"]), run.data).build()
    model.load_state_dict(load_file(path))
    torch.testing.assert_close(model.state_dict(), run.load().state_dict(), rtol=0, atol=0)
    assert settings["step"] == run.steps[-1]


def test_an_image_classifier_has_one_input_as_stored_and_gives_logits(trained):
    path = trained("convnet", "onnx")
    session = onnxruntime.InferenceSession(path)
    slots = [
        (one.name, one.type, one.shape) for one in session.get_inputs() + session.get_outputs()
    ]
    assert slots == [
        ("image", "tensor(uint8)", ["batch", 8, 8, 1]),
        ("logits", "tensor(float)", ["batch", 10]),
    ]
    assert settings_of(path)["class_names"] == list("0123456789")
    assert [file.name for file in path.parent.glob("*model.onnx*")] == ["model.onnx"]


def test_a_table_takes_its_columns_and_categories_along(trained):
    settings = settings_of(trained("mlp", "onnx"))
    assert settings["columns"] == ["age", "town", "income"]
    assert settings["categories"] == {"town": ["Köln", "Oslo", "Rome"]}
    assert settings["class_names"] == [FORMULA, "no, not Rome"]
    missing_and_unseen = torch.tensor([[np.nan, -1, 2.0]])
    (found,) = call(trained("mlp", "onnx"), missing_and_unseen)
    torch.testing.assert_close(found, trained("mlp").load()(missing_and_unseen))


def test_text_has_free_lengths(trained):
    session = onnxruntime.InferenceSession(trained("transformer", "onnx"))
    assert {one.name: one.shape for one in session.get_inputs()} == {
        "tokens": ["batch", "time"],
        "inputs": ["batch", "inputs_time"],
        "inputs_length": ["batch"],
    }
    longer_than_in_training = torch.arange(40)[None] % 9
    for name in ("attention_lm", "lstm_lm"):
        (found,) = call(trained(name, "onnx"), longer_than_in_training)
        expected = trained(name).load()(longer_than_in_training)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_images_stored_channels_first_go_in_and_come_out_that_way(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 3, 5, 6), dtype=np.uint8)
    np.savez(tmp_path / "x.npz", x=images)
    run = train(tmp_path, ArraysProblem(source=tmp_path / "x.npz"), "autoencoder", steps=1)
    export(run, tmp_path / "model.pt2")
    stored = torch.from_numpy(images)
    expected = run.load()(stored.movedim(1, -1)).movedim(-1, 1)
    torch.testing.assert_close(call(tmp_path / "model.pt2", stored)[0], expected)


def test_the_dnc_refuses_a_free_length_with_the_reason_and_takes_a_fixed_one(
    trained, cli, tmp_path
):
    path = tmp_path / "dnc.pt2"
    command = ("export", "--run-dir", trained("dnc").path, "--output", path)
    assert "loop over time steps" in cli(*command, "--format=onnx", status=1).stderr
    assert list(tmp_path.iterdir()) == []
    assert "agrees with the model" in cli(*command, "--length", 2).stdout
    inputs = torch.randint(-1, 2, (37, 2, 6), dtype=torch.int8)
    torch.testing.assert_close(call(path, inputs), [trained("dnc").load()(inputs)])


def test_a_pytorch_that_unrolls_an_lstm_exports_it_for_one_length(trained, tmp_path, monkeypatch):
    real, run, path = private._find, trained("lstm_lm"), tmp_path / "model.pt2"
    monkeypatch.setattr(private, "_find", lambda part: None if "_patches" in part else real(part))
    with pytest.raises(GlassrunError, match=r"LSTM or GRU .* PyTorch 2.11 .* one fixed length"):
        export(run, path)
    export(run, path, length=3)
    tokens = torch.arange(15).view(5, 3) % 9
    torch.testing.assert_close(call(path, tokens), [run.load()(tokens)])


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(7, 3), nn.Dropout()
        self.head = nn.Linear(3, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, mask):
        return {"logits": self.head(self.dropout(self.embedding(tokens))) * mask[..., None]}


def test_a_plain_module_exports_from_one_example_and_keeps_its_mode(tmp_path):
    model, example = Masked(), (torch.tensor([[1, 2, 3, 4]]), np.ones((1, 4), "float32"))
    assert export(model, tmp_path / "m.pt2", example=example, free_length=True) < 1e-4
    export(model, tmp_path / "m.safetensors")
    assert model.training
    assert load_file(tmp_path / "m.safetensors").keys() == {"embedding.weight", "head.weight"}
    inputs = torch.randint(7, (5, 9)), torch.rand(5, 9)
    torch.testing.assert_close(call(tmp_path / "m.pt2", *inputs), [model.eval()(*inputs)["logits"]])


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + torch.rand_like(x), "differs from the model by"),
        (lambda x: x * 2 if x.shape[0] == 1 else x, r"check on inputs of shape \[1, 3\]"),
        (lambda x: x * 2 if x.shape[0] > 10 else x, r"check on inputs of shape \[37, 3\]"),
        (lambda x: torch.stack([row + 1 for row in x]), "depends on the batch size"),
        (lambda x: x if x.sum() > 0 else -x, "cannot be exported as pt2: .*data-dependent"),
        (lambda x: x @ x, "the model itself fails"),
        (lambda x: (-x).sqrt(), "gives NaN"),
    ],
)
def test_a_failed_export_says_why_and_leaves_the_old_file(tmp_path, function, message):
    path = tmp_path / "model.pt2"
    path.write_text("old")
    with pytest.raises(GlassrunError, match=message):
        export(Calling(function), path, example=torch.ones(4, 3))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_mistakes_are_named(trained, cli, tmp_path, monkeypatch):
    run, file = trained("linear"), tmp_path / "m.onnx"
    for flags, message in [
        (["--output", tmp_path / "m.bin"], "pt2, safetensors"),
        (["--output", file, "--format=onyx"], "Did you mean 'onnx'"),
        (["--output", tmp_path, "--format=onnx"], "is not a file"),
        (["--output", file, "--length=3"], "fixed shape"),
        (["--output", file, "--checkpoint=7"], "no checkpoint 7"),
        (["--output", run.checkpoint() / "model.safetensors"], "assets or checkpoints"),
    ]:
        assert message in cli("export", "--run-dir", run.path, *flags, status=1).stderr
    with pytest.raises(GlassrunError, match="example=inputs"):
        export(nn.Linear(2, 2), file)
    with pytest.raises(GlassrunError, match="at least one row"):
        export(nn.Linear(2, 2), file, example={"x": 1})
    with pytest.raises(GlassrunError, match="glassrun.Run"):
        export(str(run.path), file)
    monkeypatch.setattr(formats, "_MOST_ONNX_BYTES", 8)
    with pytest.raises(GlassrunError, match="one ONNX file holds under 2"):
        export(run, file)
    assert list(tmp_path.iterdir()) == []


def test_a_moved_run_exports(trained, tmp_path):
    moved = Run(shutil.copytree(trained("linear").path, tmp_path / "moved"))
    assert export(moved, tmp_path / "new" / "weights", format="safetensors") == 0
    assert load_file(tmp_path / "new" / "weights").keys() == moved.load().state_dict().keys()


def test_the_example_serves_digits_with_onnx_runtime_alone(trained, spawn):
    model = trained("convnet", "onnx")
    server = spawn("-c", ALONE, EXAMPLES / "serve_digits_onnx.py", model, "--port=0")
    line = server.stdout.readline()
    assert line.startswith("Serving"), server.stderr.read()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(images):
        with opener.open(line.split()[-1], json.dumps(images).encode(), timeout=60) as response:
            return json.load(response)

    images = trained("convnet").records().batch(range(37))["image"]
    answers = post(images.reshape(37, 64).tolist())
    (expected,) = glassrun.predict(trained("convnet"), images)
    assert [one["class"] for one in answers] == expected["class"].tolist()
    assert [one["probability"] for one in answers] == pytest.approx(expected["probability"], 1e-4)
    with pytest.raises(urllib.error.HTTPError, match="400"):
        post([[1, 2, 3]])


def test_the_example_generates_text_with_onnx_runtime_alone(trained, spawn):
    run, model = trained("attention_lm"), trained("attention_lm", "onnx")
    out, err = spawn("-c", ALONE, EXAMPLES / "generate_text_onnx.py", model, "c d").communicate()
    options = glassrun.DecodeOptions(beam_size=1)
    ((best,),) = glassrun.decode(
        run.load(), Vocabulary.load(run.data.assets), ["c d"], options=options
    )
    assert out.strip() == best.text == "c d e f g h", err
