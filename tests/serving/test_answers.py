"""A model of chats gives the same answer wherever it is used, and is scored on that answer."""

import csv
import io
import json
import re
import shutil

import httpx
import openai
import peft
import pytest
import sacrebleu
import tiny_chats
import tiny_models
import torch
import transformers
from quick_runs import train as quick_run
from safetensors.torch import load_file
from tiny_chats import TEMPLATES, turns

import glassrun
from glassrun import DecodeOptions, GlassrunError, GlassrunWarning
from glassrun._recipes.pretrained.networks import LanguageModel
from glassrun._tasks.text_metrics import answer_scores
from glassrun._util.names import find

pytestmark = pytest.mark.filterwarnings(
    "ignore:TensorBoard will show no graph", "ignore:.*did not stop", "ignore:deprecated"
)
CHATS = [
    turns("sky"),
    turns("1 and and grass", "green", "2 snow"),
    [{"role": "system", "content": "Réponds."}, *turns("3 coal")],
]
SHORT = DecodeOptions(max_new_tokens=12)


def tuned(folder, family, template=None, source=None, columns=(), changes=(), **hparams):
    base = tiny_models.of_family(folder / "base", family, template=template, **dict(changes))
    # Settings for the base model's own task, which must not reach the export.
    searching = {"repetition_penalty": 5.0, "num_beams": 3, "min_length": 30}
    transformers.GenerationConfig.from_pretrained(base, **searching).save_pretrained(base)
    source = source or tiny_chats.colours(folder / "chats.jsonl")
    glassrun.datagen("chats", folder / "data", source=source, pretrained=str(base), **dict(columns))
    hparams = {"train_steps": 3, "learning_rate": 0.02, "precision": "float32"} | hparams
    folders = {"data_dir": folder / "data", "run_dir": folder / "run"}
    return glassrun.train(model="pretrained_chat", hparams=hparams, eval_every=0, **folders)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has learnt `COLOURS`, from a table with columns of its own."""
    folder, rows = tmp_path_factory.mktemp("colours"), [*tiny_chats.COLOURS.items()] * 15
    lines = (f"{n} {thing},it is a very {colour} one\n" for n, (thing, colour) in enumerate(rows))
    (folder / "pairs.csv").write_text("Thing,Colour\n" + "".join(lines))
    columns = {"prompt": "Thing", "answer": "Colour"}
    changes = {"initializer_range": 0.1, "hidden_size": 32, "max_position_embeddings": 120}
    hparams = {"tuning": "whole", "train_steps": 150, "learning_rate": 0.01}
    source = folder / "pairs.csv"
    return tuned(folder, "llama", TEMPLATES["llama3"], source, columns, changes, **hparams)


def texts(run, inputs, **options):
    return [text for batch in glassrun.predict(run, inputs, **options) for text in batch["text"]]


def plain_answer(model, tokenizer, messages, **limit):
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**given, **(limit or {"max_new_tokens": 12}))[0]
    start = 0 if model.config.is_encoder_decoder else given["input_ids"].shape[1]
    return tokenizer.decode(ids[start:], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("family", "template"), [("qwen3", "chatml"), ("gpt2", None), ("t5", None), ("bart", None)]
)
def test_both_exports_answer_under_plain_transformers_as_predict_does(tmp_path, family, template):
    run = tuned(tmp_path, family, TEMPLATES.get(template), changes={"dtype": torch.bfloat16})
    expected, has_encoder = texts(run, CHATS, options=SHORT), family in ("t5", "bart")
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    glassrun.export(run, tmp_path / "whole", format="huggingface")
    glassrun.export(run, tmp_path / "adapter", format="peft")
    config = peft.PeftConfig.from_pretrained(tmp_path / "adapter")
    base = auto.from_pretrained(config.base_model_name_or_path, dtype=torch.float32)
    base.generation_config = transformers.GenerationConfig.from_pretrained(tmp_path / "adapter")
    models = {
        "whole": auto.from_pretrained(tmp_path / "whole"),
        "adapter": peft.PeftModel.from_pretrained(base, tmp_path / "adapter"),
    }
    for name, model in models.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        assert [plain_answer(model, tokenizer, one) for one in CHATS] == expected
        assert len({file.stat().st_mode for file in (tmp_path / name).iterdir()}) == 1
    if family == "qwen3":
        assert "q_proj" in config.target_modules and config.task_type == "CAUSAL_LM"
        key = "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"
        assert load_file(tmp_path / "adapter/adapter_model.safetensors")[key].any()


def test_an_exports_answer_is_not_cut_at_the_twenty_tokens_of_transformers(run, tmp_path):
    glassrun.export(run, tmp_path / "out", format="huggingface")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    never_ends = model.generation_config.eos_token_id
    written = model.generate(torch.tensor([[5, 6]]), suppress_tokens=never_ends)
    assert written.shape[1] == 2 + model.config.max_position_embeddings // 2


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("chat_template.jinja", "assistant", "model", "template gives other tokens"),
        ("generation_config.json", "4", "5", "other stop tokens"),
        ("generation_config.json", "{", '{"repetition_penalty": 99.0,', "would not answer"),
    ],
)
def test_an_export_that_would_answer_otherwise_is_not_written(
    run, tmp_path, monkeypatch, file, old, new, reason
):
    def damaged(model, folder, save=LanguageModel.save_pretrained):
        save(model, folder)
        (folder / file).write_text((folder / file).read_text().replace(old, new))

    monkeypatch.setattr(LanguageModel, "save_pretrained", damaged)
    with pytest.raises(GlassrunError, match=reason):
        glassrun.export(run, tmp_path / "out", format="huggingface")
    assert not [*tmp_path.iterdir()]


def test_an_export_that_lost_its_adapters_is_not_written(tmp_path, monkeypatch):
    run = tuned(tmp_path, "llama", TEMPLATES["chatml"])
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda _: None)
    with pytest.raises(GlassrunError, match="fails its check"):
        glassrun.export(run, tmp_path / "out", format="huggingface")


def test_a_run_that_was_tuned_whole_has_no_adapter(run, tmp_path):
    with pytest.raises(GlassrunError, match="tuned whole, so it has no adapter"):
        glassrun.export(run, tmp_path / "out", format="peft")


def test_the_client_of_a_real_server_gets_the_answer_of_predict_and_of_the_export(
    run, spawn, tmp_path
):
    server = spawn("-m", "glassrun", "serve", "--run-dir", run.path, "--port", 0)
    chats = [turns("7 sky"), *CHATS[1:]]
    glassrun.export(run, tmp_path / "out", format="huggingface")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    expected = texts(run, chats)
    assert expected == [plain_answer(model, tokenizer, one, max_length=120) for one in chats]
    assert expected[0] == "it is a very blue one"

    url = re.search(r"http://\S+", server.stderr.readline())[0]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        (listed,) = client.models.list()
        for messages, text in zip(chats, expected, strict=True):
            asked = {"model": listed.id, "messages": messages, "temperature": 0}
            whole = client.chat.completions.create(**asked)
            with client.chat.completions.stream(**asked) as stream:
                streamed = stream.get_final_completion()
            for reply in (whole, streamed):
                assert reply.choices[0].message.content == text
                assert reply.choices[0].finish_reason == "stop"
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            assert whole.usage.prompt_tokens == len(prompt["input_ids"])
        raw = "<|turn|>user<|turn|>\n7 sky<|end|><|turn|>assistant<|turn|>\nit is"
        continued = client.completions.create(model="any", prompt=raw, temperature=0)
        assert continued.choices[0].text == " a very blue one"

        full = client.chat.completions.create(model="any", messages=turns("x" * 97), temperature=0)
        assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", 120)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(model="any", messages=turns("x" * 120))
        assert refusal.value.code == "context_length_exceeded"
    answered = httpx.post(f"{url}/predict", json={"inputs": ["7 sky"]}).json()
    assert answered == {"results": [{"text": expected[0]}]}


FILES = {
    "lines.txt": "\ufeff7 sky\r\n\r\n8 coal\r\n",
    "as_trained.csv": "id; thing\n1;7 sky\n2;8 coal\n",
    "with_answers.csv": "Thing,Colour\n7 sky,red\n8 coal,\n",
    "prompts.jsonl": '{"prompt": "7 sky"}\n{"instruction": "8 coal", "input": ""}\n',
    "chats.json": json.dumps([{"messages": turns("7 sky", "red")}, {"messages": turns("8 coal")}]),
    "strings.json": '["7 sky", "8 coal"]',
    "text.csv": "text\n7 sky\n8 coal\n",
}


@pytest.mark.parametrize("name", FILES)
def test_predict_answers_a_file_of_prompts(run, cli, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    printed = cli("predict", "--run-dir", run.path, "--input", tmp_path / name).stdout
    assert printed == "row,text\n0,it is a very blue one\n1,it is a very black one\n"


def test_predict_takes_a_column_keeps_others_and_names_a_bad_row_before_it_writes(
    run, cli, tmp_path
):
    (path := tmp_path / "new.csv").write_text("text,ask\na,7 sky\nb,8 coal\n")
    command = ("predict", "--run-dir", run.path, "--input", path)
    flags = ("--prompt=ask", "--keep-column=text", "--beam-size=3", "--batch-size=1")
    first, _ = csv.DictReader(io.StringIO(cli(*command, *flags).stdout))
    assert first == {"row": "0", "input.text": "a", "text": "it is a very blue one"}
    assert "line 2: it has text in 'text', 'ask'" in cli(*command, status=1).stderr
    path.write_text(f"Thing\n7 sky\n{'x' * 200}\n")
    refused = cli(*command, status=1)
    assert "line 3: the prompt has 2" in refused.stderr and not refused.stdout
    with pytest.warns(GlassrunWarning, match="1 of 1 answers did not stop"):
        assert texts(run, ["7 sky"], options=DecodeOptions(max_new_tokens=2)) == ["it"]
    path.write_text("7 sky\n")
    assert cli("decode", *command[1:]).stdout == "it is a very blue one\n"


@pytest.mark.parametrize(
    ("first_line", "cause"),
    [
        ("```json", "line 1: JSON Lines has one whole object"),
        ("// Exported today, by hand", "line 1: JSON Lines has one whole object"),
        ('{"messages": [{"role": "user", "content": null}]}', "it has no content, only 'role'."),
    ],
)
def test_predict_names_a_bad_first_line(run, cli, tmp_path, first_line, cause):
    (path := tmp_path / "new.jsonl").write_text(f"{first_line}\n{FILES['prompts.jsonl']}")
    assert cause in cli("predict", "--run-dir", run.path, "--input", path, status=1).stderr


def test_predict_gives_a_language_models_continuation(tmp_path):
    (tmp_path / "lines").write_text("a b c d\n" * 60)
    problem = find("problem", "text")(source=tmp_path / "lines", vocabulary="words")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "max_length": 8, "batch_size": 64}
    run = quick_run(tmp_path, problem, "lstm_lm", steps=40, learning_rate=0.05, **sizes)
    assert texts(run, ["a", {"prompt": "a b c"}]) == [" b c d", " d"]


def test_an_encoder_reads_the_start_of_a_long_prompt_and_says_so(tmp_path):
    run = tuned(tmp_path, "bart", changes={"max_position_embeddings": 32})
    with pytest.warns(GlassrunWarning, match="1 prompt.* too long for the encoder"):
        long, start = texts(run, ["xy" * 50, "xy" * 15], options=SHORT)
    assert long == start


def test_eval_counts_all_the_references_of_a_prompt_together(run, cli, tmp_path):
    run = glassrun.Run(shutil.copytree(run.path, tmp_path / "run"))
    own = json.loads(cli("eval", "--run-dir", run.path, "--json").stdout)
    assert [own[name] for name in ("exact_match", "rougeL", "stopped")] == [1, 1, 1]
    assert own["bleu"] == pytest.approx(100) and own["loss"] < 0.1

    blue, black = "it is a very blue one", "it is a very black one"
    rows = [("7 sky", "grey"), ("8 coal", "it is a very dark one"), ("7 sky", blue)]
    path = tiny_chats.write(tmp_path / "test.jsonl", ({"messages": turns(*row)} for row in rows))
    command = ("eval", "--run-dir", run.path, "--json", "--input", path)
    bleu = sacrebleu.corpus_bleu([blue, black], [["grey", rows[1][1]], [blue, None]]).score
    for flags in ((), ("--beam-size=3",)):
        found = json.loads(cli(*command, *flags).stdout)
        assert (found["examples"], found["prompts"], found["exact_match"]) == (3, 2, 0.5)
        assert (found["bleu"], found["rouge1"]) == pytest.approx((bleu, (1 + 5 / 6) / 2))
        assert found["loss"] > 1
    assert json.loads(cli(*command, "--max-new-tokens=3").stdout)["stopped"] == 0
    tiny_chats.write(path, [{"prompt": "7 sky"}])
    assert "line 1: it has no answer" in cli(*command, status=1).stderr


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        ("The cat sat, the END.", ["the end the cat"], (8 / 9, 4 / 7, 4 / 9)),
        ("a b", ["b a", "a b c d"], (1, 0.5, 2 / 3)),
        ("кот спит", ["Кот ест"], (0.5, 0, 0.5)),
        ("猫在睡", ["猫在吃"], (2 / 3, 0.5, 2 / 3)),
        ("", ["a"], (0, 0, 0)),
    ],
)
def test_rouge(answer, references, expected):
    scores = answer_scores([answer], [references])
    assert (scores["rouge1"], scores["rouge2"], scores["rougeL"]) == pytest.approx(expected)
