"""From a file of chats to the tokens that are trained."""

import csv
import functools
import importlib.util
import itertools
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tiny_models
import transformers
from tiny_chats import TEMPLATES, turns, write

import glassrun
from glassrun import GlassrunError, Vocabulary
from glassrun._data.chats.template import ChatTemplate

OTHER = {"messages": turns("Another?", "Yes.")}
SYSTEM = {"role": "system", "content": "Be kind."}
CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    @functools.cache
    def make(template, family="llama"):
        folder = tmp_path_factory.mktemp("model")
        return str(tiny_models.of_family(folder, family, template=template))

    return make


@pytest.fixture
def made(tmp_path, model_with):
    """Each training example's ids, and its text with the trained tokens in [[ ]]."""

    def make(source, template=None, family="llama", **options):
        source = write(tmp_path / "chats.jsonl", source) if isinstance(source, list) else source
        options = {"eval_source": write(tmp_path / "other.jsonl", [OTHER]), **options}
        model, data = model_with(template, family), tmp_path / "data"
        records = glassrun.datagen("chats", data, source=source, pretrained=model, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        rows = [records["train"][number] for number in range(len(records["train"]))]
        return [row["tokens"].tolist() for row in rows], [marked(tokenizer, row) for row in rows]

    return make


def marked(tokenizer, row):
    runs = itertools.groupby(zip(row["tokens"], row["trained"], strict=True), lambda pair: pair[1])
    texts = ((trained, tokenizer.decode([one for one, _ in run])) for trained, run in runs)
    return "".join(f"[[{text}]]" if trained else text for trained, text in texts)


def answers_in(text):
    return [piece.partition("]]")[0] for piece in text.split("[[")[1:]]


@pytest.mark.parametrize("family", TEMPLATES)
def test_the_ids_are_the_templates_and_only_answers_and_their_ends_are_trained(
    made, model_with, family
):
    messages = turns("Is the cat in?", "No, the dog.", "And now?", "The cat.")
    (ids,), (text,) = made([{"messages": messages}], TEMPLATES[family])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_with(TEMPLATES[family]))
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
    form = " {}</s>" if family == "mistral" else "{}<|end|>"
    assert answers_in(text) == [form.format("No, the dog."), form.format("The cat.")]


def published(name):
    """A real model's template, as TRL ships it, and the markers in it."""
    trl = importlib.util.find_spec("trl") or pytest.skip("TRL is not installed.")
    path = Path(trl.origin).with_name("chat_templates") / f"{name}.jinja"
    if not path.is_file():
        pytest.skip("This release of TRL lacks the template.")
    template = path.read_text(encoding="utf-8")
    return template, re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<\w+_of_turn>", template)


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>"),
        ("gemma3", "<end_of_turn>"),
        ("phi3", "<|end|>"),
        ("mistral_v3", "</s>"),
        ("lfm2", "<|im_end|>"),
    ],
)
def test_the_ids_are_those_of_published_templates(tmp_path, name, end):
    template, markers = published(name)
    tokenizer = tiny_models.byte_tokenizer(template=template)
    # Llama's own tokenizer has a token for the blank line after a header, wherever it stands.
    tokenizer.add_tokens(["\n\n"])
    tokenizer.add_special_tokens({"extra_special_tokens": sorted({*markers})})
    model = tiny_models.of_family(tmp_path / "base", "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    messages = [SYSTEM] * (name != "mistral_v3") + turns("Who?", "The dog.", "Now?", "The cat.")
    sources = {"source": {"messages": messages}, "eval_source": OTHER}
    sources = {k: write(tmp_path / f"{k}.jsonl", [row]) for k, row in sources.items()}
    records = glassrun.datagen("chats", tmp_path / "data", pretrained=str(model), **sources)
    row = records["train"][0]
    assert row["tokens"].tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert answers_in(marked(tokenizer, row)) == [f"The dog.{end}", f"The cat.{end}"]


def test_reasoning_that_the_template_drops_even_from_the_last_turn_is_trained(made, caplog):
    template = (
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}"
        "{{ eos_token if m.role == 'assistant' else ':' }}{% endfor %}"
        "{{ '<think>' if add_generation_prompt }}"
    )
    rows = [{"messages": turns("a", "<think>hm</think>b", "c", "<think>so</think>d")}]
    texts = ["a:<think>[[hm</think>b</s>]]", "a:b</s>c:<think>[[so</think>d</s>]]"]
    assert made(rows, template)[1] == texts
    assert "text that the template would drop" in caplog.text


def test_a_template_that_writes_only_parts_is_refused(made):
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    with pytest.raises(GlassrunError, match="leaves out plain text"):
        made([OTHER], template)


PARTS = [{"type": "text", "text": "Add\n\n"}, {"type": "text", "text": "1, 2"}]
LAYOUTS = {
    "messages": {"messages": [SYSTEM, *turns("Add\n\n1, 2", "3")]},
    "parts": {"messages": [SYSTEM, *turns(PARTS, [{"type": "text", "text": "3"}])]},
    "sharegpt": {
        "conversations": [
            {"from": "system", "value": "Be kind."},
            {"from": "human", "value": "Add\n\n1, 2"},
            {"from": "gpt", "value": "3"},
        ]
    },
    "completion": {"system": "Be kind.", "prompt": "Add\n\n1, 2", "completion": 3},
    "lists": {"prompt": [SYSTEM, *turns("Add\n\n1, 2")], "completion": turns("", "3</s>")[1:]},
    "alpaca": {"system": "Be kind.", "instruction": "Add", "input": "1, 2", "output": "3"},
}


def saved(folder, rows, suffix):
    path = folder / f"rows.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif suffix == "json":
        path.write_text(json.dumps(rows, indent=1))
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            (writer := csv.DictWriter(file, rows[0])).writeheader()
            writer.writerows(rows)
    return write(path, rows) if suffix == "jsonl" else path


@pytest.mark.parametrize(
    ("layout", "suffix"),
    [
        *((layout, "jsonl") for layout in LAYOUTS),
        *itertools.product(("sharegpt", "alpaca"), ("json", "parquet", "csv")),
    ],
)
def test_every_layout_in_every_format_gives_the_same_example(made, tmp_path, layout, suffix):
    _, texts = made(saved(tmp_path, [LAYOUTS[layout]] * 2, suffix))
    assert texts == ["<s>System: Be kind.\nUser: Add\n\n1, 2\nAssistant:\n[[3</s>]]\n"] * 2


def test_tool_calls_are_trained_and_their_results_are_not(made, tmp_path, caplog):
    call = {"id": "1", "function": CALL | {"arguments": '{"a": 1}'}}
    messages = [
        *turns("Add."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        *turns("", "Two.")[1:],
    ]
    rows = [{"messages": messages, "tools": [{"name": "add"}]}]
    for source in (rows, saved(tmp_path, rows, "parquet")):
        (text,) = made(source, TEMPLATES["chatml"])[1]
        assert answers_in(text) == [f"<call>{json.dumps(CALL)}</call><|end|>", "Two.<|end|>"]
        assert 'tools\n[{"name": "add"}]' in text and "tool\n2<|end|>" in text
    (text,) = made(rows, TEMPLATES["gemma"])[1]
    assert answers_in(text)[0] == f"{json.dumps(CALL)}<|end|>"
    assert "which the template does not write" in caplog.text


def test_an_answer_that_is_context_is_not_trained(made):
    weighed = turns("a", "b", "c", "d")
    weighed[1]["weight"] = 0
    rows = [{"messages": weighed}, {"prompt": turns("a", "b", "c"), "completion": "d"}]
    assert list(map(answers_in, made(rows)[1])) == [["d</s>"]] * 2


def test_a_template_that_rewrites_earlier_turns_gives_each_answer_its_own_example(made):
    template = (
        "{% for m in messages %}{{ m.content if loop.last else m.content.split('|')[-1] }}"
        "{{ eos_token if m.role == 'assistant' else ':' }}{% endfor %}"
    )
    _, texts = made([{"messages": turns("a", "hm|b", "c", "so|d")}], template)
    assert texts == ["a:[[hm|b</s>]]", "a:b</s>c:[[so|d</s>]]"]


def test_an_answer_follows_the_ids_of_its_prompt_and_always_ends_with_a_stop(made, model_with):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    (ids,), (text,) = made([{"messages": turns("Who?", "the cat")}], template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_with(template))
    prompt = tokenizer.apply_chat_template(turns("Who?"), add_generation_prompt=True)["input_ids"]
    assert ids[: len(prompt)] == prompt and answers_in(text) == ["the cat\n</s>"]


def test_the_token_with_which_the_template_ends_an_answer_becomes_a_stop(made, tmp_path):
    made([{"messages": turns("a", "b")}], TEMPLATES["phi3"].replace("<|end|>", "<|turn|>"))
    assert Vocabulary.load(tmp_path / "data/chats/assets").stop_ids == (2, 4, 3)


def test_long_examples_are_counted_and_no_answer_is_cut(made, caplog):
    chats = [("a", "b"), ("c", "x" * 50), ("x" * 50, "d"), ("e", "f", "g", "x" * 50)]
    rows = [{"messages": turns(*one)} for one in chats]
    assert list(map(answers_in, made(rows, max_length=40)[1])) == [["b</s>"], ["f</s>"]]
    assert "2 of 4 examples are too long, with over 40 tokens, and left out" in caplog.text
    assert "1 of 4 examples is too long, with over 40 tokens. Their last turns" in caplog.text
    with pytest.raises(GlassrunError, match="4 of 4 examples are too long"):
        made(rows, max_length=5)

    _, texts = made(rows[:3], family="bart", max_length=8)
    assert texts == ["<s>a</s>[[<s>b</s>]]", "<s>xxxxxx</s>[[<s>d</s>]]"]
    assert "1 of 3 examples is too long, with a prompt of over 8 tokens" in caplog.text


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": turns("a")}, "it has no answer"),
        ({"messages": turns("a", " ")}, "an answer is empty"),
        ({"messages": turns("a", "b<|end|>c")}, "holds '<|end|>', at which the model would stop"),
        ({"messages": [{"role": "usr", "content": "a"}]}, "message 1: its role is 'usr'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "message 1: it has no content"),
        ({"messages": turns([{"type": "image_url"}], "b")}, "'image_url', and only text"),
        ({"messages": "hello"}, "damaged JSON"),
        ({"messages": [SYSTEM, *turns("a", "b")]}, "refuses it: No system role"),
        ({"question": "a"}, "it has text in 'question', and none in 'messages'"),
        (7, "7 is no JSON object"),
    ],
)
def test_a_bad_row_is_named_by_its_line(made, row, cause):
    with pytest.raises(GlassrunError, match=r"chats\.jsonl, line 2: ") as refusal:
        made([{"messages": turns("a", "b")}, row], TEMPLATES["gemma"])
    assert cause in str(refusal.value)


def test_the_first_five_bad_rows_are_named_at_once(made):
    good, bad = {"messages": turns("a", "b")}, [{"messages": turns("a", " ")}, {"question": "a"}]
    for rows, lines in [([good, *bad, good], "23"), (bad * 9, "12345")]:
        with pytest.raises(GlassrunError) as refusal:
            made(rows)
        assert re.findall(r"line (\d+):", str(refusal.value)) == list(lines)


def test_a_tokenizer_that_joins_lines_is_named(made, caplog, monkeypatch):
    made([{"messages": turns("a", "b\nc")}])
    assert "several lines" not in caplog.text
    monkeypatch.setattr(ChatTemplate, "text", lambda template, ids: "d e")
    made([{"messages": turns("a", "d\ne")}])
    assert "1 of 1 examples is answered in several lines" in caplog.text


@pytest.mark.parametrize(("suffix", "place"), [("json", "line 6"), ("csv", "line 4")])
def test_lines_are_counted_where_a_row_has_several(made, tmp_path, suffix, place):
    source = saved(tmp_path, [{"q": "a\nb", "r": "c"}, {"q": "d", "r": ""}], suffix)
    with pytest.raises(GlassrunError, match=f"{place}: it has no answer in 'r'"):
        made(source, prompt="q", answer="r")


@pytest.mark.parametrize("greeting", [(), ("Hi", "Hello")])
def test_a_prompt_is_never_in_both_training_and_validation(tmp_path, model_with, greeting):
    def prompts(source, **options):
        splits = glassrun.datagen(
            "chats", tmp_path / "data", source=source, pretrained=model_with(None), **options
        )
        chats = (splits[name].batch(range(len(splits[name])))["chat"] for name in ("train", "eval"))
        chats = [[json.loads(chat)["messages"] for chat in one] for one in chats]
        return [[chat[len(greeting)]["content"].lower() for chat in one] for one in chats]

    asked = ((f"{'Qq'[n % 2]}{n // 5}", f"a{n}", *[f"more {n}"] * (n % 2 * 2)) for n in range(100))
    rows = [{"messages": turns(*greeting, *one)} for one in asked]
    source = write(tmp_path / "chats.jsonl", rows)
    train, held = prompts(source)
    assert (len(train), len(held)) == (90, 10) and not {*train} & {*held}
    given = write(tmp_path / "given.jsonl", [rows[0], {"messages": turns(*greeting, "new", "a")}])
    assert prompts(source, eval_source=given)[1] == ["new"]
    with pytest.raises(GlassrunError, match="Every prompt of the validation data"):
        prompts(source, eval_source=source)
    options = {"source": source, "pretrained": model_with(None), "test_source": given}
    assert len(glassrun.datagen("chats", tmp_path / "tested", **options)["test"]) == 1
