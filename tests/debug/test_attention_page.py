import io

import pytest
import torch
from PIL import Image

import glassrun
from glassrun._data.text.vocabulary import PretrainedVocabulary, Vocabulary
from glassrun._experiments.recipe import recipe_task
from glassrun._recipes.text.problems import Text, Translate
from glassrun._tasks.text import TextTask
from glassrun.debug._attention import Label, Layer, attention_layers, attention_page, labels_of

TEXT = "Ein Kätzchen sieht 猫狗 😀, שלום <b>!"
SMALL = "hidden_size=16,filter_size=16,num_hidden_layers=1,num_heads=2,max_length=16"


def texts(labels):
    return [" ".join(label).strip() for label in labels]


def pretrained(style):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    models, cutters, decoders = tokenizers.models, tokenizers.pre_tokenizers, tokenizers.decoders
    if style == "##":
        tokens = ["</s>", "Ein", "Kätz", "##chen"]
        cutter = tokenizers.Tokenizer(models.WordPiece({t: n for n, t in enumerate(tokens)}))
        cutter.pre_tokenizer, cutter.decoder = cutters.Whitespace(), decoders.WordPiece()
    else:
        tokens = ["</s>", "▁Ein", "▁Kätz", "chen", "▁", *(f"<0x{n:02X}>" for n in range(256))]
        cutter = tokenizers.Tokenizer(models.Unigram([(t, -1.0) for t in tokens], 0, True))
        cutter.pre_tokenizer = cutters.Metaspace()
        cutter.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    vocabulary = PretrainedVocabulary({"source": "", "eos_id": 0, "size": 300, "files": {}})
    vocabulary.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=cutter, eos_token="</s>"
    )
    return vocabulary


@pytest.mark.parametrize("unit", ["subwords", "bytes", "characters", "words", "tensor2tensor"])
def test_there_is_a_piece_for_each_id_and_they_join_to_the_text(unit):
    if unit == "tensor2tensor":
        tokens = ["<pad>_", "<EOS>_", "Kätz", "chen_", *map(chr, range(32, 127))]
        vocabulary = Vocabulary(tokens, unit=unit)
    else:
        vocabulary = Vocabulary.build([TEXT, "Kätzchen"], unit=unit)
    pieces = vocabulary._pieces(ids := [*vocabulary.encode(TEXT), vocabulary.eos_id])
    assert len(pieces) == len(ids) and "".join(pieces[:-1]) == TEXT
    assert pieces[-1].strip() == "<EOS>" and vocabulary._pieces([]) == []


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("subwords", "Kätzchen Kätzchen 猫", "Kätzchen|␣Kätzchen|␣猫 1/3|␣猫 2/3|␣猫 3/3"),
        ("subwords", "😀", "␣|😀 1/4|😀 2/4|😀 3/4|😀 4/4"),
        ("bytes", "äö", "ä 1/2|ä 2/2|ö 1/2|ö 2/2"),
        ("characters", "a \n\t\u202eि", "a|␣|↵|⇥|\\u202e|◌ि"),
        ("words", "Kätzchen Hund", "Kätzchen|<unk>"),
        ("##", "Ein Kätzchen", "Ein|␣Kätz|chen"),
        ("▁", "Ein Kätzchen 猫é</s>", "Ein|␣Kätz|chen|␣|猫 1/3|猫 2/3|猫 3/3|é 1/2|é 2/2|</s>"),
    ],
)
def test_labels_are_readable(kind, text, expected):
    # Subwords learn a token that holds a space and the first byte of a Chinese character.
    lines = ["Kätzchen 狗", "Kätzchen 空", "a \n\t\u202eि"]
    vocabulary = Vocabulary.build(lines, unit=kind) if kind.isalpha() else pretrained(kind)
    assert texts(labels_of(vocabulary, vocabulary.encode(text))) == expected.split("|")


def test_a_token_without_text_is_labelled_by_its_id():
    assert texts(labels_of(pretrained("##"), [1, 299, 2])) == ["Ein", "<299>", "␣Kätz"]


def test_a_language_models_rows_are_one_token_ahead_of_its_columns(tmp_path):
    (lines := tmp_path / "lines").write_text("a b c d\n" * 40)
    glassrun.datagen(Text(source=lines, vocabulary="words"), tmp_path)
    names = {"problem": "text", "model": "attention_lm", "data_dir": tmp_path, "eval_every": 0}
    run = glassrun.train(run_dir=tmp_path / "run", hparams=SMALL, train_steps=1, **names)
    task, model = recipe_task(run.recipe()), run.load()
    model.output_bias.data[task.vocabulary.encode("d")] = 100
    (layer,) = attention_layers(task, model, "c a b", [])
    assert texts(layer.columns) == ["<EOS>", "c", "a", "b"]
    assert texts(layer.rows) == ["c", "a", "b", "d"]


@pytest.mark.parametrize(("family", "start"), [("bart", "</s>"), ("t5", "<pad>")])
def test_a_pretrained_encoder_and_decoder_are_told_apart(tmp_path, monkeypatch, family, start):
    base = pytest.importorskip("tiny_models").of_family(tmp_path / "base", family)
    chats = pytest.importorskip("tiny_chats").colours(tmp_path / "chats.jsonl")
    glassrun.datagen("chats", tmp_path / "data", source=chats, pretrained=str(base))
    names = {"model": "pretrained_chat", "data_dir": tmp_path / "data", "eval_every": 0}
    run = glassrun.train(run_dir=tmp_path / "run", train_steps=1, **names)
    task = recipe_task(run.recipe())
    # An answer as long as the source leaves only the names of the modules to go by.
    answer = task.vocabulary.encode("xyzw")
    monkeypatch.setattr(task, "generate", lambda *_, sources: [answer[: len(sources[0]) - 1]])
    encoder, decoder, cross = attention_layers(task, run.load(), "ä", [])
    assert texts(encoder.rows)[-3:] == ["ä 1/2", "ä 2/2", "</s>"] and cross.columns == encoder.rows
    assert texts(decoder.columns)[:2] == [start, "x"] and texts(cross.rows)[:2] == ["x", "y"]


@pytest.fixture
def page(browser):
    page, troubles = browser.new_page(offline=True, has_touch=True), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda sent: sent.url[:4] == "http" and troubles.append(sent))
    yield page
    page.close()
    assert troubles == []


def visit(page, html):
    page.set_content(html)
    page.wait_for_selector("body[data-drawn]")


def middle(section, row, column):
    """Where the two labels cross."""
    section.locator(".cells").scroll_into_view_if_needed()
    left = section.locator(".queries li").nth(row).bounding_box()
    top = section.locator(".columns li").nth(column).bounding_box()
    return top["x"] + top["width"] / 2, left["y"] + left["height"] / 2


def test_mouse_keys_and_touch_show_the_models_weight(tmp_path, cli, page, monkeypatch):
    (lines := tmp_path / "lines").write_text("a <b> c\nc a\n<b> <b> a c\n" * 4)
    files = dict.fromkeys(("source", "target", "eval_source", "eval_target"), lines)
    glassrun.datagen(Translate(**files, vocabulary="words"), tmp_path)
    names = {"problem": "translate", "model": "transformer", "data_dir": tmp_path, "eval_every": 0}
    run = glassrun.train(run_dir=tmp_path / "run", hparams=SMALL, train_steps=1, **names)
    vocabulary, model = Vocabulary.load(run.path), run.load().eval()
    source = [*vocabulary.encode("a <b> c"), vocabulary.eos_id]
    tokens = [vocabulary.eos_id, *vocabulary.encode("c a <b>")]
    with glassrun.capture(model, "*cross_attention.attention_weights") as seen:
        logits = model(torch.tensor([tokens]), torch.tensor([source]), torch.tensor([4]))
    ((weights,),), last = seen.values(), vocabulary.tokens[logits[0, -1].argmax()]
    monkeypatch.setattr(TextTask, "generate", lambda *_, **__: [tokens[1:]])
    assert "0 tokens" in cli("probe", "--run-dir", run.path, "--text", "", status=1).stderr
    cli("probe", "--run-dir", run.path, "--text", "a <b> c", "--output", tmp_path)
    visit(page, (tmp_path / "attention.html").read_text("utf-8"))

    encoder, decoder, cross = page.locator("section").all()
    given, answer = ["a", "<b>", "c", "<EOS>"], ["<EOS>", "c", "a", "<b>", last]
    for section, labels in (
        (encoder, given + given),
        (decoder, answer[:-1] + answer[1:]),
        (cross, given + answer[1:]),
    ):
        assert section.locator("li").all_inner_texts() == labels  # Columns, then rows.
        assert ("its position produces" in section.inner_text()) == (section is not encoder)
    cross.get_by_text("Head 1").click()
    page.mouse.move(*middle(cross, 1, 2))
    assert page.inner_text("#tip") == f"a → c {weights[0, 1, 1, 2]:.3f}"
    cross.locator(".cells").press("ArrowLeft")
    assert page.inner_text("#tip") == f"a → <b> {weights[0, 1, 1, 1]:.3f}"
    page.mouse.move(0, 0)
    assert not page.is_visible("#tip")
    page.touchscreen.tap(*middle(cross, 3, 0))
    assert page.inner_text("#tip") == f"{last} → a {weights[0, 1, 3, 0]:.3f}"


def test_odd_labels_keep_their_place_and_the_scale_has_the_cells_colours(page):
    words = ["שלום", "مرحبا", "␣</script><img␣src=x>", "猫Ｗ" * 12]
    labels, weights = list(map(Label, words)), torch.full((1, 4, 4), 0.25)
    weights[0, 3, 3] = torch.nan
    visit(page, attention_page([Layer("odd", labels, labels, weights, True, True)], words[2]))
    section, frame = page.locator("section"), page.locator(".map").bounding_box()
    assert section.locator("li").all_inner_texts() == words * 2
    assert page.locator("img").count() == 0
    for box in (label.bounding_box() for label in section.locator("bdi").all()):
        assert box["x"] >= frame["x"] and box["y"] >= frame["y"]
    page.mouse.move(*middle(section, 0, 1))
    query, key, value = (one.bounding_box()["x"] for one in page.locator("#tip > *").all())
    assert query < key < value
    page.mouse.move(*middle(section, 3, 3))
    assert page.inner_text("#tip b") == "NaN"

    page.mouse.move(0, 0)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        cell = middle(section, 1, 1)
        tick = section.get_by_text("0.25", exact=True).bounding_box()
        picture = Image.open(io.BytesIO(page.screenshot()))
        on_scale = picture.getpixel((tick["x"] + tick["width"] / 2, tick["y"] - 5))
        assert picture.getpixel(cell) == pytest.approx(on_scale, abs=4)


def test_a_page_of_many_heads_takes_about_a_byte_for_each_weight():
    torch.manual_seed(0)
    labels, weights = [Label("␣word")] * 128, torch.randn(12, 128, 128).mul(2).softmax(-1)
    html = attention_page([Layer("layer", labels, labels, weights, True, True)] * 4, "text")
    assert len(html.encode()) < 4 * 1.2 * weights.numel()
