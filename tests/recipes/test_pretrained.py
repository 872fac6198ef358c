import contextlib
import json
import os
import shutil

import numpy as np
import onnxruntime
import pytest
import tiny_models
import torch
import transformers
from hub import COMMIT, hub_service
from PIL import Image
from safetensors.torch import load_file

import glassrun
from glassrun import GlassrunError

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
ROWS = [
    {"review": "the cat was great", "stars": 1},
    {"review": "a plot was awful and bad", "stars": 1},
]


def train(folder, problem="table", model="pretrained", run="run", **hparams):
    options = {"data_dir": folder / "data", "run_dir": folder / run, "save_frozen": False}
    return glassrun.train(problem=problem, model=model, hparams=hparams, eval_every=0, **options)


@pytest.fixture
def reviews(tmp_path):
    source = tiny_models.reviews(tmp_path / "reviews.csv")
    glassrun.datagen("table", tmp_path / "data", source=source, text="review")
    return {"pretrained": str(tiny_models.text_encoder(tmp_path / "bert")), "batch_size": 16}


@pytest.mark.parametrize("tuning", ["frozen", "lora", "whole"])
def test_a_text_model_trains_what_it_should_and_resumes_exactly_without_its_source(
    tmp_path, reviews, tuning
):
    hparams = {**reviews, "tuning": tuning, "head_steps": 20, "learning_rate": 0.01}
    whole = train(tmp_path, run="whole", train_steps=30, **hparams)
    run = train(tmp_path, train_steps=11, **hparams)
    original = load_file(tmp_path / "bert/model.safetensors")["encoder.layer.0.output.dense.weight"]
    shutil.rmtree(tmp_path / "bert")
    model = run.trainer(hparams={"train_steps": 30}).run().load()
    torch.testing.assert_close(model.state_dict(), whole.load().state_dict(), rtol=0, atol=0)

    layer = model.encoder.backbone.encoder.layer[0].output.dense
    assert torch.equal(layer.weight, original) == (tuning != "whole")
    assert tuning != "lora" or layer.lora_B["default"].weight.any()
    (together,) = glassrun.predict(run, ROWS)
    assert together["class"].tolist() == ["yes", "no"]
    tokens = torch.tensor([[2] * 90, [3, 4] + [-1] * 88, [5] * 89 + [-1], [6] * 3 + [-1] * 87])
    padded = model.encoder(tokens)
    with torch.no_grad():  # Then texts are grouped by length, which must change nothing.
        torch.testing.assert_close(model.encoder(tokens), padded)


def test_cached_features_give_what_the_encoder_gives_and_so_does_an_export(tmp_path, reviews):
    run = train(tmp_path, train_steps=20, **reviews)
    recipe, model, records = run.recipe(), run.load(), run.records()
    batch = next(recipe.reader(records, False).once())
    cached = model(batch["inputs"], batch["model:ngrams"], features=batch["model:features"])
    stored = records.batch(range(len(cached)))
    arrays = {"inputs": run.data.kind.model_input(stored), **recipe.extra_inputs(stored)}
    torch.testing.assert_close(model(*map(torch.tensor, arrays.values())), cached)
    glassrun.export(run, tmp_path / "model.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, arrays)
    np.testing.assert_allclose(logits, cached.detach(), atol=1e-4)


@pytest.mark.parametrize("tuning", ["frozen", "lora"])
def test_pictures_reach_the_encoder_at_its_own_size_and_scale(tmp_path, tuning):
    for shade, name in ((60, "dark"), (190, "light")):
        (tmp_path / "in" / name).mkdir(parents=True)
        for n in range(10):
            Image.new("L", (24, 24), shade + n).save(tmp_path / f"in/{name}/{n}.png")
    glassrun.datagen("image_folder", tmp_path / "data", source=tmp_path / "in")
    folder = tiny_models.picture_encoder(tmp_path / "vit")
    hparams = {"pretrained": str(folder), "tuning": tuning, "head_steps": 20, "batch_size": 8}
    run = train(tmp_path, "image_folder", train_steps=20, **hparams)
    (found,) = glassrun.predict(run, tmp_path / "in")
    assert found["class"].tolist() == ["dark"] * 10 + ["light"] * 10
    if tuning == "frozen":
        pixels = torch.full((1, 3, 16, 16), (51 / 255 - 0.5) / 0.25)
        expected = transformers.AutoModel.from_pretrained(folder)(pixels).last_hidden_state[:, 0]
        torch.testing.assert_close(run.load().encoder(torch.full((1, 24, 24, 1), 51)), expected)
        glassrun.export(run, tmp_path / "model.onnx")


def test_a_models_own_code_and_pickles_are_never_run(tmp_path, reviews):
    folder = tmp_path / "bert"
    config = json.loads((folder / "config.json").read_text())
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": own}))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(GlassrunError, match="none of the model's own code"):
        train(tmp_path, **reviews)
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(GlassrunError, match="safetensors"):
        train(tmp_path, **reviews)


def without_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    return str(folder)


@pytest.mark.parametrize("tuning", ["frozen", "lora"])
def test_an_encoder_without_its_tokenizer_is_refused(tmp_path, reviews, tuning):
    without_tokenizer(tmp_path / "bert")
    with pytest.raises(GlassrunError, match="tokenizer of .* cannot tell words apart"):
        train(tmp_path, tuning=tuning, head_steps=0, **reviews)
    assert not (tmp_path / "run/run.json").exists()


def test_a_language_model_without_its_tokenizer_is_refused(tmp_path):
    (lines := tmp_path / "lines.txt").write_text("the cat sat down\n" * 60)
    folder = tiny_models.language_model(tmp_path / "gpt")
    glassrun.datagen("text", tmp_path / "data", source=lines, vocabulary=str(folder))
    without_tokenizer(folder)
    with pytest.raises(GlassrunError, match="tokenizer of .* cannot tell words apart"):
        glassrun.datagen("text", tmp_path / "other", source=lines, vocabulary=str(folder))
    with pytest.raises(GlassrunError, match="tokenizer of .* cannot tell words apart"):
        train(tmp_path, "text", "pretrained_lm")


@pytest.mark.parametrize(
    ("words", "merges", "is_sound"),
    [
        ("a b c ab bc", ["a b", "b c"], True),
        ("a b c ab bc", [], False),
        ("a b c", [], True),
        ("a", [], False),
    ],
)
def test_a_tokenizer_must_give_back_its_own_words(tmp_path, words, merges, is_sound):
    without_tokenizer(tiny_models.language_model(tmp_path))
    (tmp_path / "vocab.json").write_text(json.dumps({w: n for n, w in enumerate(words.split())}))
    (tmp_path / "merges.txt").write_text("\n".join(merges))
    with contextlib.nullcontext() if is_sound else pytest.raises(GlassrunError, match="apart"):
        assert glassrun.download_pretrained(tmp_path, tokenizer=True) == tmp_path


def test_a_new_process_completes_a_partial_download_and_then_needs_no_hub(tmp_path, spawn):
    model = tiny_models.text_encoder(tmp_path / "models/someone/tiny")
    cached = tmp_path / "home/hub/models--someone--tiny"
    snapshot = cached / "snapshots" / COMMIT
    without_tokenizer(shutil.copytree(model, snapshot))  # As AutoModel.from_pretrained leaves it.
    for name in ("1_Pooling/config.json", "2_Dense/model.safetensors", "onnx/config.json"):
        (model / name).parent.mkdir()
        (model / name).write_text(name)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    with hub_service(tmp_path / "models", tmp_path / "home") as hub:

        def download():
            hub.requests.clear()
            code = "import glassrun; print(glassrun.download_pretrained('someone/tiny'))"
            out, errors = spawn("-c", code, env=os.environ | hub.variables).communicate()
            assert out == f"{snapshot}\n", errors
            lacking = [
                one
                for one in model.rglob("*.*")
                if not (snapshot / one.relative_to(model)).exists()
            ]
            assert lacking == [model / "onnx/config.json"]
            return hub.requests

        assert download() and not download()
        (snapshot / "tokenizer.json").unlink()
        download()


def test_a_model_of_the_wrong_sort_is_named(tmp_path, reviews):
    folder = tiny_models.picture_encoder(tmp_path / "vit")
    with pytest.raises(GlassrunError, match="has texts, and ViTModel does not read them"):
        train(tmp_path, pretrained=str(folder))
    with pytest.raises(GlassrunError, match="needs the problem text"):
        train(tmp_path, model="pretrained_lm")
    with pytest.warns(glassrun.GlassrunWarning, match="cannot read the text in 'review'"):
        train(tmp_path, model="mlp")


@pytest.mark.parametrize("tuning", ["lora", "whole"])
def test_a_language_model_is_tuned_decoded_and_exported_in_its_own_layout(cli, tmp_path, tuning):
    folder = tiny_models.language_model(tmp_path / "gpt")
    (tmp_path / "story.txt").write_text("the cat sat down\n" * 200)
    glassrun.datagen(
        "text", tmp_path / "data", source=tmp_path / "story.txt", vocabulary=str(folder)
    )
    hparams = {"tuning": tuning, "max_length": 16, "batch_size": 64, "precision": "float32"}
    run = train(tmp_path, "text", "pretrained_lm", train_steps=150, learning_rate=0.02, **hparams)
    shutil.rmtree(folder)
    run.trainer(hparams={"train_steps": 151}).run()
    (tmp_path / "prompts").write_text("the\nthe cat sat\n")
    for beams in (1, 3):
        flags = ("--input", tmp_path / "prompts", "--beam-size", beams)
        assert cli("decode", "--run-dir", run.path, *flags).stdout == "the cat sat down\n" * 2

    export = ("export", "--run-dir", run.path, "--format=huggingface", "--output", tmp_path / "out")
    cli(*export)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = model.generate(torch.tensor([[0, *tokenizer("the").input_ids]]), max_new_tokens=3)
    assert tokenizer.decode(ids[0, 1:]) == "the cat sat down"
    assert "already holds something" in cli(*export, status=1).stderr
