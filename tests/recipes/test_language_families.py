"""A pretrained language model does in glassrun what it does in plain transformers."""

import itertools
import weakref

import pytest
import tiny_models
import torch
import transformers

import glassrun
from glassrun import DecodeOptions, GlassrunError, Vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
LINES = ["the cat sat", "a <|turn|>marker</s> and an e\u0301"]
START, END = 1, 2


def data_of(folder, lines=("the cat sat",) * 40):
    (source := folder.parent / "lines.txt").write_text("\n".join(lines), encoding="utf-8")
    return glassrun.datagen("text", folder.parent / "data", source=source, vocabulary=str(folder))


def train(folder, **hparams):
    data_of(folder)
    return glassrun.train(
        model="pretrained_lm",
        hparams={"max_length": 64, "batch_size": 64, "train_steps": 1, "precision": "float32"}
        | hparams,
        data_dir=folder.parent / "data",
        run_dir=folder.parent / "run",
        eval_every=0,
        save_frozen=False,
    )


def plain(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def ids_of(line):
        ids = tokenizer(line).input_ids
        return ids if ids[0] == START else [END, *ids]

    return model, tokenizer, ids_of


@torch.no_grad()
def log_prob(model, ids):
    ids = torch.tensor([ids])
    return model(ids[:, :-1]).logits.log_softmax(2).gather(2, ids[:, 1:, None]).sum().item()


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_a_tuned_model_scores_and_continues_raw_text_as_its_export_does(tmp_path, family):
    folder = tiny_models.of_family(tmp_path / "base", family, dtype=torch.bfloat16)
    run = train(folder, learning_rate=0.05)
    model, vocabulary = run.load(), Vocabulary.load(run.path)
    assert {one.dtype for one in model.parameters() if not one.requires_grad} == {torch.bfloat16}
    glassrun.export(run, tmp_path / "out", format="huggingface")
    theirs, tokenizer, ids_of = plain(tmp_path / "out")

    found = [one.log_prob for one in glassrun.score(model, vocabulary, LINES)]
    expected = [log_prob(theirs, [*ids_of(line), END]) for line in LINES]
    assert found == pytest.approx(expected, abs=2e-3)
    assert abs(found[0] - log_prob(plain(folder)[0], [*ids_of(LINES[0]), END])) > 0.02

    prompts = list(map(ids_of, LINES))
    for beams in (1, 3):
        options = DecodeOptions(max_new_tokens=6, beam_size=beams)
        results = glassrun.generate(model, prompts, eos_id=vocabulary.stop_ids, options=options)
        for prompt, (best,) in zip(prompts, results, strict=True):
            added = log_prob(theirs, prompt + best.ids) - log_prob(theirs, prompt)
            assert len(best.ids) < 6 or best.log_prob == pytest.approx(added, abs=2e-3)
    greedy = theirs.generate(torch.tensor(prompts[:1]), max_new_tokens=6)[0, len(prompts[0]) :]
    text = tokenizer.decode([*itertools.takewhile(lambda one: one not in (2, 4), greedy.tolist())])
    options = DecodeOptions(max_new_tokens=6)
    ((best,),) = glassrun.decode(model, vocabulary, LINES[:1], options=options)
    assert best.text.split() == (LINES[0] + text.replace("\0", " ")).split()


def test_each_line_and_each_window_begins_with_the_start_token_which_is_never_a_target(tmp_path):
    run = train(tiny_models.of_family(tmp_path / "base", "llama"), max_length=16, learning_rate=0)
    line = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")("the cat sat").input_ids
    assert run.records("train")[0]["targets"].tolist() == [*line, END]
    for training in (True, False):
        batch = next(iter(run.recipe().reader(run.records("train"), training)))
        assert (batch["tokens"][:, 0] == START).all() and START not in batch["targets"]
        assert (batch["tokens"][:, 2:][batch["tokens"][:, 1:-1] == END] == START).all()

    # Past the context, scoring and decoding keep it too.
    model, vocabulary, seen = run.load(), Vocabulary.load(run.path), []
    model.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    with pytest.warns(glassrun.GlassrunWarning, match="longer than the model's context"):
        list(glassrun.score(model, vocabulary, ["the cat sat" * 5]))
    glassrun.generate(model, [line * 3], eos_id=None, options=DecodeOptions(max_new_tokens=20))
    assert {int(row[0]) for tokens in seen for row in tokens if len(row) > 1} == {START}


def test_a_further_stop_token_ends_a_line_and_the_export_keeps_the_template(tmp_path):
    folder = tiny_models.of_family(tmp_path / "base", "llama", template="{{ messages }}")
    data_of(folder, ["the cat<|end|> sat"] * 40)
    hparams = "tuning=whole,learning_rate=0.02,max_length=32,batch_size=64,train_steps=60"
    names = {"data_dir": tmp_path / "data", "run_dir": tmp_path / "run"}
    run = glassrun.train(model="pretrained_lm", hparams=hparams, eval_every=0, **names)
    ((best,),) = glassrun.decode(run.load(), Vocabulary.load(run.path), ["the"])
    assert best.text == "the cat"
    glassrun.export(run, tmp_path / "out", format="huggingface")
    assert plain(tmp_path / "out")[1].chat_template == "{{ messages }}"


def test_a_token_that_the_model_has_no_row_for_matters_only_in_a_text(tmp_path):
    tokenizer = tiny_models.byte_tokenizer()
    folder = tiny_models.of_family(tmp_path / "base", "llama", vocab_size=len(tokenizer))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    tokenizer.save_pretrained(folder)
    vocabulary = Vocabulary.load(train(folder).path)
    with pytest.raises(GlassrunError, match="holds '<image>', and .* has no embedding"):
        vocabulary.encode("an <image>")


def test_a_model_of_very_few_tokens_decodes(tmp_path):
    folder = tiny_models.language_model(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(6)
    model.save_pretrained(folder)
    data_of(folder, ["the film was good"] * 40)
    names = {"data_dir": tmp_path / "data", "run_dir": tmp_path / "run"}
    run = glassrun.train(model="pretrained_lm", hparams="train_steps=1", eval_every=0, **names)
    found = glassrun.decode(run.load(), Vocabulary.load(run.path), ["the", "the film"])
    assert [best.text[:3] for (best,) in found] == ["the", "the"]


def test_a_backward_pass_keeps_no_wide_copy_of_a_frozen_weight(tmp_path):
    folder = tiny_models.of_family(tmp_path / "base", "llama", dtype=torch.bfloat16)
    model, copies = train(folder).load(), []
    widening = model.model.lm_head.parametrizations.weight
    widening.register_forward_hook(
        lambda *call: copies.append(weakref.ref(call[2].untyped_storage()))
    )
    logits = model(torch.tensor([[START, 9, 10]]))
    assert logits.requires_grad and copies and all(copy() is None for copy in copies)
