"""Tuning on chats: what the loss counts, and that nothing but the examples decides it."""

import shutil

import pytest
import tiny_chats
import tiny_models
import torch
import transformers
from ranks import forks, on_processes
from tiny_chats import TEMPLATES

import glassrun
from glassrun import GlassrunError
from glassrun._torch import private

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")


def make_data(folder, family, **changes):
    template = None if family in tiny_models.ENCODER_DECODERS else TEMPLATES["chatml"]
    model = tiny_models.of_family(folder / "base", family, template=template, **changes)
    source = tiny_chats.colours(folder / "chats.jsonl")
    glassrun.datagen("chats", folder / "data", source=source, pretrained=str(model))


def train(folder, run="run", options=(), **hparams):
    return glassrun.train(
        model="pretrained_chat",
        hparams={"train_steps": 2, "precision": "float32", "schedule": "constant"} | hparams,
        data_dir=folder / "data",
        run_dir=folder / run,
        **{"eval_every": 0, "save_frozen": False, "device": "cpu", **dict(options)},
    )


def trained_weights(model):
    return {name: one for name, one in model.named_parameters() if one.requires_grad}


@pytest.mark.parametrize(
    ("family", "packs"),
    [
        *((one, True) for one in ("gpt2", "llama", "mistral", "gemma2", "qwen3")),
        *((one, False) for one in ("bloom", "lfm2", "qwen3_5_text", "mamba", "t5", "bart")),
    ],
)
def test_a_batch_has_the_loss_and_gradients_of_its_examples_alone_in_transformers(
    tmp_path, family, packs
):
    make_data(tmp_path, family)
    run = train(tmp_path, tuning="whole", learning_rate=0, train_steps=1)
    recipe, model, records, shapes = run.recipe(), run.load(), run.records("train"), []
    model.model.register_forward_pre_hook(
        lambda _, __, given: shapes.append(
            given.get("input_ids", given.get("attention_mask")).shape
        ),
        with_kwargs=True,
    )
    head = model.model.get_output_embeddings()
    head.register_forward_hook(lambda *call: shapes.append(call[2].shape))
    batch = next(
        iter(glassrun.InputReader(recipe.reader(records, True).source, batch_size=8).once())
    )
    loss = recipe.loss(model, batch)["loss"]
    loss.compute().backward()
    assert (shapes[0][0] < 8) == packs and shapes[-1][:-1].numel() == loss.count

    has_encoder = family in tiny_models.ENCODER_DECODERS
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    theirs, total = auto.from_pretrained(tmp_path / "base"), 0
    for row in map(records.__getitem__, range(8)):
        ids, trained = torch.tensor(row["tokens"]), torch.tensor(row["trained"]).bool()
        pair = (ids[~trained], ids[trained]) if has_encoder else (ids, ids.where(trained, -100))
        total += theirs(input_ids=pair[0][None], labels=pair[1][None]).loss * trained.sum()
    (total / loss.count).backward()
    torch.testing.assert_close(loss.total, total)
    expected = {name: one.grad for name, one in theirs.named_parameters()}
    found = {name: one.grad for name, one in model.model.named_parameters()}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


SGD = {"optimizer": "sgd", "learning_rate": 0.5, "warmup_steps": 0, "train_steps": 3, "ema": 0.9}


def with_little_memory(most):
    """As an allocator that has room for the activations of `most` examples."""

    def check(module, arguments):
        if type(module).__name__ == "CausalModel" and len(arguments[0]) > most:
            torch.empty(1 << 60, dtype=torch.uint8)

    return torch.nn.modules.module.register_module_forward_pre_hook(check)


def train_on_process(rank, folder):
    with with_little_memory(1 if rank else 8):
        train(folder, "two", batch_size=7, **SGD)


@forks
def test_micro_batches_processes_recomputing_and_a_lack_of_memory_change_nothing(tmp_path, caplog):
    make_data(tmp_path, "gpt2", dtype=torch.bfloat16)
    expected = trained_weights(train(tmp_path, batch_size=7, **SGD).load())
    assert all(one.any() for one in expected.values())
    train(
        tmp_path, "parts", {"recompute": True}, batch_size=7, microbatches=3, packing=False, **SGD
    )
    with with_little_memory(2):
        train(tmp_path, "short", batch_size=7, **SGD)
    assert "ran out of memory. Trying it in 4 micro-batches" in caplog.text
    on_processes(2, train_on_process, tmp_path)
    for name in ("parts", "short", "two"):
        found = trained_weights(glassrun.Run(tmp_path / name).load())
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    with with_little_memory(0), pytest.raises(RuntimeError, match="Even one example at a time"):
        train(tmp_path, "none")


@pytest.mark.parametrize(("family", "precision"), [("llama", "bfloat16"), ("t5", "float32")])
def test_a_run_resumes_exactly_without_its_source_and_its_steps_replay(tmp_path, family, precision):
    make_data(tmp_path, family, dtype=torch.bfloat16)
    hparams = {"ema": 0.9, "precision": precision}
    whole = train(tmp_path, "whole", train_steps=6, **hparams)
    run = train(tmp_path, train_steps=3, **hparams)
    shutil.rmtree(tmp_path / "base")
    resumed = run.trainer(hparams={"train_steps": 6}).run()
    torch.testing.assert_close(
        resumed.load().state_dict(), whole.load().state_dict(), rtol=0, atol=0
    )
    assert len(glassrun.debug.rewind(resumed, 5).examples) == 8
    assert "Example" in str(glassrun.debug.explain(resumed, step=5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_a_processor_that_has_bfloat16_computes_in_it(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(private, "cpu_has_bfloat16", lambda: dtype == torch.bfloat16)
    model = tiny_models.of_family(tmp_path / "base", "llama", dtype=torch.bfloat16)
    source, found = tiny_chats.colours(tmp_path / "chats.jsonl"), set()

    def note(module, _, output):
        if type(module).__name__ == "CausalModel" and output.requires_grad:
            found.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        options = {"hparams": "train_steps=2", "device": "cpu"}
        glassrun.fit(source, run_dir=tmp_path / "run", pretrained=model, **options)
    assert found == {dtype}


def test_suspects_finds_a_wrong_answer_in_a_mixture_of_chats_and_pairs(tmp_path):
    model = str(tiny_models.of_family(tmp_path / "base", "llama"))
    rows = [f"thing {n},{'zqxj' if n == 7 else 'blue'}" for n in range(30)]
    (tmp_path / "pairs.csv").write_text("\n".join(["q,a", *rows]))
    sources = {"a": tiny_chats.colours(tmp_path / "chats.jsonl"), "b": tmp_path / "pairs.csv"}
    columns = {"prompt": {"b": "q"}, "answer": {"b": "a"}}
    data = tmp_path / "data"
    glassrun.datagen("a=chats,b=chats", data, source=sources, pretrained=model, **columns)
    hparams = {"tuning": "whole", "learning_rate": 0.02, "train_steps": 30}
    run = train(tmp_path, options={"problem": "a,b", "eval_every": 30}, **hparams)
    suspects = glassrun.debug.suspects(run)
    assert suspects.sources[0] == "b"
    assert all(one in str(suspects) for one in ("pairs.csv, line 9", "thing 7", "[[z]]qxj"))


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_fit_learns_the_answers_and_shows_them(cli, tmp_path, family):
    model = tiny_models.of_family(tmp_path / "base", family)
    if family == "t5":
        rows = [f"thing {n},blue" for n in range(30)]
        (source := tmp_path / "pairs.csv").write_text("\n".join(["q,a", *rows]))
        flags, example = ("--prompt", "q", "--answer", "a"), "</s>[[blue</s>]]"
    else:
        rows = ({"instruction": f"thing {n}", "input": "", "output": "blue"} for n in range(30))
        source = tiny_chats.write(tmp_path / "chats.jsonl", rows)
        flags, example = ("--recompute",), "Assistant:\n  [[blue</s>]]"
    hparams = ("--hparams", "tuning=whole,learning_rate=0.03,train_steps=40")
    command = ("fit", source, "--run-dir", tmp_path / "run", "--pretrained", model)
    shown = cli(*command, *flags, *hparams).stdout
    before, after = map(float, shown.partition("Validation loss: ")[2].split()[:3:2])
    assert after < 0.5 < 4 < before
    assert shown.count("wanted: blue\n") == shown.count("after:  blue\n") == 3
    assert "before: blue" not in shown and example in shown
    assert cli(*command, *flags).stdout == shown


def test_fit_compares_the_losses_of_the_same_examples_after_a_full_evaluation(cli, tmp_path):
    model, run = tiny_models.of_family(tmp_path / "base", "llama"), tmp_path / "run"
    source = tiny_chats.colours(tmp_path / "chats.jsonl", 60)
    command = ("fit", source, "--run-dir", run, "--pretrained", model, "--eval-fraction", 0.5)
    hparams = ("--hparams", "train_steps=1,learning_rate=0,batch_size=1")

    def losses():
        return cli(*command, *hparams).stdout.partition("Validation loss: ")[2].split()[:5:2]

    partly = losses()
    cli("eval", "--run-dir", run, "--max-new-tokens", 1)
    wholly = losses()
    assert partly[0] == partly[1] != wholly[0] == wholly[1]
    assert wholly[2] == f"({glassrun.Run(run).data.sizes['eval']}"


def test_fit_takes_long_examples_a_few_at_a_time_on_the_cpu(tmp_path):
    model = tiny_models.of_family(tmp_path / "base", "llama")
    rows = ({"prompt": f"{n}" + "x" * 600, "completion": "y"} for n in range(20))
    source, sizes = tiny_chats.write(tmp_path / "chats.jsonl", rows), []

    def note(module, arguments):
        if type(module).__name__ == "CausalModel":
            sizes.append(arguments[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        options = {"hparams": "train_steps=2", "device": "cpu"}
        glassrun.fit(source, run_dir=tmp_path / "run", pretrained=model, **options)
    assert 600 < max(sizes) <= 2048


def test_fit_names_what_is_missing(tmp_path):
    (source := tmp_path / "pairs.csv").write_text("q,a\nwhat,that\nwho,him\n")
    model = tiny_models.of_family(tmp_path / "base", "gpt2", n_positions=32)
    for options, cause in [
        ({"prompt": "q"}, "Give both"),
        ({"prompt": "z", "answer": "a"}, "line 2: it has text in 'q', 'a', and none in 'z'"),
        ({"prompt": "q", "answer": "a", "max_length": 33}, "past this model's limit of 32"),
        ({"prompt": "q", "answer": "a", "pretrained": "none"}, "Chats need a pretrained model"),
    ]:
        with pytest.raises(GlassrunError, match=cause):
            glassrun.fit(source, run_dir=tmp_path / "run", **{"pretrained": model, **options})
