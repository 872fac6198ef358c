"""A run's vectors are those of plain transformers, from the same raw text or picture."""

import json

import numpy as np
import onnxruntime
import pytest
import tiny_models
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional

import glassrun
from glassrun._recipes.pretrained.encoders import PictureEncoder, TextEncoder, Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT, VISION = SIZES | {"vocab_size": 20}, SIZES | {"image_size": 16, "patch_size": 8}
STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1]}
SQUARE = {"height": 16, "width": 16}
TEXTS = ["the cat sat down <end>", "good <end>", "a plot was awful and bad and bad <end>"]


def saved(folder, model, pooling=None, *more):
    tiny_models.text_encoder(folder)
    model.save_pretrained(folder)
    if pooling:
        kinds = ["Transformer", "Pooling", *more]
        modules = [{"path": f"{n}_{one}", "type": f"st.{one}"} for n, one in enumerate(kinds)]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return model.eval()


def bert():
    return tf.BertModel(tf.BertConfig(**TEXT))


def states(model, ids):
    return model.base_model(ids).last_hidden_state[0]


TEXT_FAMILIES = {
    "bert": (bert, None, lambda m, ids: states(m, ids).mean(0)),
    "bge": (bert, {"pooling_mode_cls_token": True}, lambda m, ids: states(m, ids)[0]),
    "mpnet": (
        lambda: tf.MPNetModel(tf.MPNetConfig(**TEXT, pad_token_id=1)),
        {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
        lambda m, ids: torch.cat([states(m, ids).amax(0), states(m, ids).mean(0)]),
    ),
    "qwen3": (
        lambda: tf.Qwen3Model(tf.Qwen3Config(**TEXT, num_key_value_heads=2, head_dim=8)),
        {"pooling_mode": "lasttoken"},
        lambda m, ids: states(m, ids)[-1],
    ),
    "t5": (
        lambda: tf.T5EncoderModel(tf.T5Config(vocab_size=20, d_model=8, d_ff=8, num_layers=1)),
        {"pooling_mode_mean_sqrt_len_tokens": True},
        lambda m, ids: m(ids).last_hidden_state[0].sum(0) / ids.shape[1] ** 0.5,
    ),
    "classifier": (
        lambda: tf.RobertaForSequenceClassification(tf.RobertaConfig(**TEXT)),
        None,
        lambda m, ids: states(m, ids)[0],
    ),
    "clip": (
        lambda: tf.CLIPModel(
            tf.CLIPConfig(text_config=TEXT | {"eos_token_id": 0}, vision_config=VISION)
        ),
        None,
        lambda m, ids: m.text_model(ids).pooler_output[0],
    ),
}


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_text_is_pooled_as_the_model_was_trained_to(tmp_path, family):
    build, pooling, vector = TEXT_FAMILIES[family]
    model = saved(tmp_path, build(), pooling)
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path)
    wanted = [vector(model, tokenizer(text, return_tensors="pt").input_ids) for text in TEXTS]
    tokens = torch.tensor(Tokenizer(tmp_path, 32)({"text": TEXTS}, ["text"]))
    torch.testing.assert_close(TextEncoder(tmp_path).eval()(tokens), torch.stack(wanted))


def test_siglip_reads_a_text_padded_to_its_full_length(tmp_path):
    config = tf.SiglipConfig(text_config=TEXT, vision_config=VISION)
    model = saved(tmp_path, tf.SiglipModel(config))
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path, pad_token="<unknown>")
    tokenizer.save_pretrained(tmp_path)
    ids = tokenizer(TEXTS, padding="max_length", max_length=64, return_tensors="pt").input_ids
    tokens = torch.tensor(Tokenizer(tmp_path, 256)({"text": TEXTS}, ["text"]))
    torch.testing.assert_close(TextEncoder(tmp_path)(tokens), model.text_model(ids).pooler_output)


def test_a_tokenizer_written_in_python_is_used(tmp_path):
    (tmp_path / "vocab.txt").write_text("<cls>\n<pad>\n<eos>\n<unk>\nA\nC\nG\n<mask>")
    tf.EsmTokenizer(tmp_path / "vocab.txt").save_pretrained(tmp_path)
    tf.EsmModel(tf.EsmConfig(**TEXT, pad_token_id=1)).save_pretrained(tmp_path)
    assert Tokenizer(tmp_path, 5).rows({"x": ["GA", "ACGA"]}, ["x"]) == [
        [0, 6, 4, 2],
        [0, 4, 5, 6, 2],
    ]


def trained(folder, problem):
    hparams = {"pretrained": str(folder / "model"), "train_steps": 1, "batch_size": 4}
    options = {"data_dir": folder / "data", "run_dir": folder / "run", "eval_every": 0}
    return glassrun.train(problem=problem, model="pretrained", hparams=hparams, **options)


def test_a_run_keeps_the_layers_after_the_pooling_and_an_older_run_keeps_the_mean(tmp_path):
    folder = tmp_path / "model"
    model = saved(folder, bert(), {"pooling_mode_cls_token": True}, "Dense", "Normalize")
    dense = torch.nn.Linear(16, 16)
    (folder / "2_Dense").mkdir()
    save_file(dense.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    settings = {"in_features": 16, "out_features": 16, "bias": True}
    settings["activation_function"] = "torch.nn.modules.activation.Tanh"
    (folder / "2_Dense/config.json").write_text(json.dumps(settings))
    source = tiny_models.reviews(tmp_path / "reviews.csv")
    glassrun.datagen("table", tmp_path / "data", source=source, text="review")
    run, ids = trained(tmp_path, "table"), torch.tensor([[2, 12, 13]])
    (folder / "2_Dense/model.safetensors").unlink()
    wanted = functional.normalize(dense(states(model, ids)[:1]).tanh())
    torch.testing.assert_close(run.load().encoder(ids), wanted)
    with pytest.raises(glassrun.GlassrunError, match="cannot apply the model's last step"):
        TextEncoder(folder)

    (run.path / "assets/encoder.json").unlink()
    torch.testing.assert_close(run.recipe().build().encoder(ids)[0], states(model, ids).mean(0))


def pooled(outputs):
    return outputs.pooler_output.flatten(1)


def first(outputs):
    return outputs.last_hidden_state[:, 0]


CROPPING = {"size": {"shortest_edge": 19}, "crop_size": SQUARE}
PICTURE_FAMILIES = {
    "ViT": ("ViTImageProcessorPil", {"size": SQUARE}, VISION, first),
    "Dinov2": ("BitImageProcessorPil", CROPPING, VISION, pooled),
    "CLIPVision": ("CLIPImageProcessorPil", CROPPING, VISION, pooled),
    "SiglipVision": ("SiglipImageProcessorPil", {"size": SQUARE}, VISION, pooled),
    "Beit": ("BeitImageProcessorPil", {"size": SQUARE}, VISION, pooled),
    "ViTMAE": ("ViTImageProcessorPil", {"size": SQUARE}, VISION, first),
    "ResNet": ("ConvNextImageProcessorPil", {"size": {"shortest_edge": 16}}, STAGES, pooled),
    "MobileViT": ("MobileViTImageProcessorPil", CROPPING, None, pooled),
    "EfficientNet": ("EfficientNetImageProcessorPil", {"size": SQUARE}, None, pooled),
}


def picture_model(folder, family):
    name, settings, sizes, _ = PICTURE_FAMILIES[family]
    # The last two are large, and it is their processors that are unusual.
    family, sizes = (family, sizes) if sizes else ("ConvNext", STAGES | {"num_stages": 2})
    model = getattr(tf, f"{family}Model")(getattr(tf, f"{family}Config")(**sizes)).eval()
    model.save_pretrained(folder)
    return model, getattr(tf, name)(**settings)


@pytest.mark.parametrize("family", PICTURE_FAMILIES)
def test_a_picture_goes_through_the_models_own_processor(tmp_path, family):
    model, processor = picture_model(tmp_path, family)
    processor.save_pretrained(tmp_path)
    if family == "ViTMAE":
        model.config.mask_ratio = 0.0
    for shape in ((24, 24, 3), (9, 14, 3)):
        pictures = torch.randint(256, (2, *shape), dtype=torch.uint8)
        pixels = processor([*map(Image.fromarray, pictures.numpy())], return_tensors="pt")
        encoder = PictureEncoder(tmp_path, None, shape).eval()
        torch.testing.assert_close(encoder(pictures), PICTURE_FAMILIES[family][3](model(**pixels)))
        assert torch.equal(encoder.pixels.in_torch(pictures), pixels.pixel_values.float())


def test_image_size_scales_both_the_resizing_and_the_crop(tmp_path):
    _, processor = picture_model(tmp_path, "CLIPVision")
    tf.CLIPProcessor(image_processor=processor, tokenizer=tf.CLIPTokenizer()).save_pretrained(
        tmp_path
    )
    pictures = torch.randint(256, (1, 24, 24, 3), dtype=torch.uint8)
    wanted = processor(pictures[0].numpy(), size={"shortest_edge": 38}, crop_size=32).pixel_values
    encoder = PictureEncoder(tmp_path, 32)
    np.testing.assert_array_equal(encoder.pixels(pictures), wanted)
    assert encoder(pictures).shape == (1, 16)


def test_an_export_holds_the_processor_and_an_older_run_keeps_its_plain_scaling(tmp_path):
    model, processor = picture_model(tmp_path / "model", "Dinov2")
    processor.save_pretrained(tmp_path / "model")
    pictures = np.random.default_rng(0).integers(256, size=(20, 16, 16, 3), dtype=np.uint8)
    for number, picture in enumerate(pictures):
        (tmp_path / f"in/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(tmp_path / f"in/{number % 2}/{number}.png")
    glassrun.datagen("image_folder", tmp_path / "data", source=tmp_path / "in")
    run, given = trained(tmp_path, "image_folder"), torch.tensor(pictures)
    glassrun.export(run, tmp_path / "model.onnx")
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": pictures})
    np.testing.assert_allclose(logits, run.load()(given).detach(), atol=1e-4)

    (run.path / "assets/encoder.json").unlink()
    mean, std = torch.tensor(processor.image_mean), torch.tensor(processor.image_std)
    uncropped = ((given / 255 - mean) / std).permute(0, 3, 1, 2)
    torch.testing.assert_close(run.load().encoder(given), first(model(uncropped)))
