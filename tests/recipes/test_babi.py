import functools
import hashlib
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_stories
import torch
import toys
from file_server import serve_files
from PIL import Image
from ranks import forks, on_processes

import glassrun
from glassrun import GlassrunError, GlassrunWarning, Run, Vocabulary
from glassrun._experiments.assembly import trainer_by_name
from glassrun._recipes.dnc import babi
from glassrun._recipes.dnc import model as dnc_model
from glassrun._recipes.dnc.story_model import StoryDNC
from glassrun._serving.serve.answers import answers_of

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
server = pytest.fixture(serve_files)
SMALL = "hidden_size=32,slots=6,width=32,batch_size=256,question_steps=2,compile_cell=false"
STORY = "John strolled into the park. Fred strolled into the office. Which room has John?"
TOUR = "The tour starts in the park. It ends in the garden. What is the route?"
ASKED = "1 Ann naps.\n2 Who naps?\tAnn\t1\n"


def options(data, **more):
    names = {"problem": "babi", "hparams_set": "dnc_babi", "hparams": SMALL, "data_dir": data}
    return names | {"check": False, "eval_every": 0, "device": "cpu"} | more


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("babi")
    glassrun.datagen("babi", folder, source=tiny_stories.write(folder / "raw", 200), tasks=(1, 19))
    return folder


@pytest.fixture(scope="module")
def run(data):
    hparams = f"{SMALL},task_repeats=[4]"
    return glassrun.train(run_dir=data / "run", **options(data, hparams=hparams, train_steps=150))


@pytest.fixture(scope="module")
def beginner(data):
    return glassrun.train(run_dir=data / "beginner", **options(data, train_steps=14, eval_every=14))


def read(folder, source, **flags):
    problem = babi.Babi(source=source, **flags)
    problem.prepare(folder)
    return {split: list(problem.generate(split)) for split in problem.splits}


def one_task(folder, train, test=ASKED):
    (folder / "qa2_ours_train.txt").write_bytes(train.encode())
    (folder / "qa2_ours_test.txt").write_bytes(test.encode())
    return read(folder, folder, tasks=(2,))


def test_a_story_is_stored_as_facts_questions_and_answers(tmp_path):
    story = "1 Ann has a Cup.\n2 What has Ann? \tcup\t1\n3 Ann has jam.\n4 And now?\tcup,jam\t1 3\n"
    splits = one_task(tmp_path, "\ufeff" + (story + ASKED + "\n\n").replace("\n", "\r\n"))
    (stored,), decode = splits["train"], Vocabulary.load(tmp_path).decode
    assert [*map(decode, stored["facts"])] == ["ann has a cup", "ann has jam"]
    assert [*map(decode, stored["questions"])] == ["what has ann", "and now"]
    assert [*map(decode, stored["answers"])] == ["cup", "cup jam"]
    assert (stored["times"].tolist(), stored["task"], len(stored)) == ([1, 2], 2, 5)
    assert decode(splits["eval"][0]["facts"][0]) == "ann <unk>"


def test_stories_are_read_in_the_given_encoding(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"qa2_ours_{split}.txt").write_text(ASKED.replace("Ann", "Юля") * 2, "cp1251")
    read(tmp_path, tmp_path, tasks=(2,), encoding="cp1251")
    assert "юля" in Vocabulary.load(tmp_path).tokens


def test_the_last_tenth_of_the_training_stories_is_held_out(tmp_path):
    splits = one_task(tmp_path, ASKED * 27 + (ASKED + "3 Who naps?\tAnn\t1\n") * 3)
    assert [len(story["times"]) for story in splits["train"]] == [1] * 27
    assert [len(story["times"]) for story in splits["eval"]] == [2] * 3


def test_an_archive_a_download_and_a_folder_give_the_same(tmp_path, server, monkeypatch):
    raw = tiny_stories.write(tmp_path / "raw")
    for other in ("en", "hn-10k"):
        (raw / "tasks" / other).mkdir()
        (raw / "tasks" / other / "qa1_whereabouts_train.txt").write_text(ASKED * 2)
    archive = Path(shutil.make_archive(str(tmp_path / "all"), "gztar", raw))
    server.files["all.tar.gz"] = content = archive.read_bytes()
    monkeypatch.setattr(babi, "URL", server.url + "all.tar.gz")
    monkeypatch.setattr(babi, "CHECKSUM", "sha256:" + hashlib.sha256(content).hexdigest())
    first, *others = (
        read(tmp_path, source, tasks=(1,), tmp_dir=tmp_path / "cache")
        for source in (archive, None, raw, raw / "tasks" / "en-10k")
    )
    assert [len(stories) for stories in first.values()] == [36, 4, 30]
    np.testing.assert_equal(others, [first] * 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ASKED + "Ann naps.\n", "line 3: expected a number and a sentence"),
        (ASKED + "\n3 ...\n", "line 4: expected a number and a sentence"),
        (ASKED + "3 Who?\tAnn\tfirst\n", "line 3: expected a number and a sentence"),
        (ASKED + "4 Ann naps.\n", "line 3: expected the number 3, or 1 to begin"),
        ("2 Ann naps.\n", "line 1: expected the number 1,"),
        (ASKED + "3 Who naps? Ann 1\n", "line 3: the question .* has no answer"),
        (ASKED + "3 Ann naps.\tAnn\n", "line 3: .* no question mark"),
        (ASKED + "1 Ann naps.\n", "line 3: the story that begins here needs"),
        ("\n", "holds no story"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, text, message):
    with pytest.raises(GlassrunError, match=rf"qa2_ours_train\.txt,? {message}"):
        one_task(tmp_path, text)


def test_tasks_that_cannot_be_had_are_named(tmp_path, data, cli):
    flags = ["--problem=babi", "--source", data / "raw", "--data-dir", tmp_path]
    assert "no file en-10k/qa2_*_train.txt" in cli("datagen", *flags, status=1).stderr
    assert "'21' is none" in cli("datagen", *flags, "--tasks=1,21", status=1).stderr
    cli("datagen", *flags, "--tasks=19")
    with pytest.raises(GlassrunError, match="one training story"):
        one_task(tmp_path, ASKED)


def test_the_published_archive_has_a_thousand_test_questions_a_task(tmp_path, real_data):
    splits = read(tmp_path, real_data / "babi" / "tasks_1-20_v1-2.tar.gz", tasks=(8, 17))
    assert [len(stories) for stories in splits.values()] == [1800 + 1125, 200 + 125, 200 + 125]
    assert sum(len(story["answers"]) for story in splits["test"]) == 2000
    decode = Vocabulary.load(tmp_path).decode
    answers = {decode(answer) for story in splits["train"] for answer in story["answers"]}
    assert {"nothing", "apple football milk", "yes"} <= answers


def test_it_learns_both_tasks_and_answers_typed_stories(run, cli, tmp_path):
    results = json.loads(cli("eval", "--run-dir", run.path, "--split=test", "--json").stdout)
    assert results["mean_error"] < 0.05
    more = " John strolled into the garden. which room has john?"
    (tmp_path / "typed").write_text(f"{STORY}\n\n{TOUR}\n{STORY}{more}\n")
    answers = cli("decode", "--run-dir", run.path, "--input", tmp_path / "typed").stdout
    assert answers.splitlines() == ["park", "", "park,garden", "park; garden"]
    served = answers_of(run.load(), run.recipe()._task, 1)
    assert served([STORY]) == [{"text": "park"}]
    with pytest.warns(GlassrunWarning, match="asks nothing"):
        assert served(served.schema()["examples"]) == [{"text": ""}]


def test_slips_in_a_typed_story_are_explained(run, cli, tmp_path, monkeypatch):
    respond = run.recipe()._task.decoder(run.load())
    with pytest.warns(GlassrunWarning, match="never saw 'ambled'"):
        respond([STORY.replace("strolled", "ambled")])
    with pytest.raises(GlassrunError, match="has 10 words, and this model reads at most 6"):
        respond([STORY.replace(".", "", 1)])
    (tmp_path / "typed").write_text(f"Which room has John?\n{STORY}\n")
    with (tmp_path / "typed").open() as typed:
        monkeypatch.setattr("sys.stdin", typed)
        said = cli("decode", "--run-dir", run.path, "--interactive")
    assert said.stdout == "\npark\n" and "whole story on one line" in said.stderr


def test_a_line_that_cannot_be_answered_stops_no_other(run, cli, tmp_path):
    (tmp_path / "typed").write_text(f"{STORY}\nWhich room has John?\n{STORY}\n")
    said = cli("decode", "--run-dir", run.path, "--input", tmp_path / "typed")
    assert said.stdout == "park\n\npark\n" and "Line 2 is left blank" in said.stderr


def test_what_does_not_apply_is_refused(run, data, cli, tmp_path):
    (tmp_path / "typed").write_text(STORY)
    flags = ["--run-dir", run.path, "--input", tmp_path / "typed"]
    assert "neither searches" in cli("decode", *flags, "--beam-size=2", status=1).stderr
    for command in ("predict", "score"):
        assert "Use `glassrun decode`" in cli(command, *flags, status=1).stderr
    assert "Only a text model" in cli("probe", *flags[:2], "--text=John", status=1).stderr
    with pytest.raises(GlassrunError, match="must know the model's input"):
        glassrun.export(run, tmp_path / "model.onnx")
    glassrun.export(run, tmp_path / "model.safetensors")
    with pytest.raises(GlassrunError, match="only the model 'dnc' reads"):
        glassrun.train(problem="babi", model="mlp", data_dir=data, run_dir=tmp_path / "run")


def test_an_answer_is_right_only_whole_and_in_order_and_tasks_count_alike(run):
    answers = torch.tensor([[[3, 4], [0, 0]], [[3, 4], [3, 0]], [[3, 0], [4, 0]]])
    given = torch.tensor([[[3, 4], [5, 5]], [[4, 3], [3, 4]], [[3, 0], [4, 0]]])

    class Fixed(torch.nn.Module):
        def forward(self, *inputs):
            return torch.nn.functional.one_hot(given, 6).float()

    batch = dict.fromkeys(("facts", "questions", "times"))
    batch |= {"answers": answers, "task": torch.tensor([19, 19, 1])}
    errors = run.recipe().loss(Fixed().eval(), batch)["tasks"].compute()
    expected = {"mean_error": 1 / 3, "failed_tasks": 1, "error_1": 0, "error_19": 2 / 3}
    assert errors == pytest.approx(expected)


def errors_in(results):
    return {name: value for name, value in results.items() if "error" in name or "failed" in name}


def test_the_errors_are_the_same_in_batches_of_any_size(beginner, cli):
    whole, alone = (
        json.loads(cli("eval", "--run-dir", beginner.path, "--json", "--batch-size", size).stdout)
        for size in (10_000, 1)
    )
    assert errors_in(whole) == errors_in(alone) and 0 < whole["mean_error"] < 1


def _train(rank, run_dir, data):
    glassrun.train(run_dir=run_dir, **options(data, train_steps=14, eval_every=14))


@forks
def test_two_processes_train_and_count_as_one_does(tmp_path, data, monkeypatch):
    # In bfloat16, Muon would magnify the last bits in which the gradients' sums differ.
    monkeypatch.setattr("glassrun._torch.muon.has_bfloat16", lambda device: False)
    on_processes(2, _train, tmp_path / "run", data)
    _train(0, tmp_path / "single", data)
    shared, single = Run(tmp_path / "run"), Run(tmp_path / "single")
    torch.testing.assert_close(
        shared.load().state_dict(), single.load().state_dict(), atol=1e-3, rtol=0
    )
    recipe = shared.recipe()
    alone = glassrun.Evaluator(recipe.loss, recipe.reader(shared.records("eval"), False))
    assert errors_in(shared._store.sound_results("eval", 14)) == errors_in(alone.run(shared.load()))


def test_training_repeats_tasks_and_renames_stories_so_that_they_stay_true(beginner):
    recipe, records = beginner.recipe(), beginner.records("train")
    decode = Vocabulary.load(beginner.data.assets).decode
    renamed, plain = (recipe.reader(records, training) for training in (True, False))
    assert len(plain.source) == 360 and plain.transform is None
    assert len(renamed.source) == 180 * (1 + recipe.hparams.task_repeats[18])
    batch = plain.source.batch(np.arange(60))
    batch = {name: torch.as_tensor(values) for name, values in batch.items()}
    new = renamed.transform(batch, glassrun.BatchContext(torch.Generator(), None, None))
    changed = decode(batch["facts"][new["facts"] != batch["facts"]]).title().split()
    assert set(changed) == {*tiny_stories.PEOPLE, *map(str.title, tiny_stories.ROOMS)}
    for facts, questions, times, answers, _ in zip(*new.values(), strict=True):
        for question, time, answer in zip(questions, times, answers, strict=True):
            rooms = {words[0]: words[-1] for words in map(str.split, map(decode, facts[:time]))}
            assert rooms[decode(question).split()[-1]] == decode(answer)


def small_model(**more):
    torch.manual_seed(0)
    shape = {"hidden_size": 4, "slots": 3, "width": 6, "addressing": "age", "residual": True}
    return StoryDNC(9, 4, 2, 2, **shape | more)


@pytest.mark.parametrize("addressing", ["age", "links"])
def test_an_answer_depends_only_on_its_question_and_the_facts_before_it(addressing):
    model, times = small_model(addressing=addressing), torch.tensor([[2, 5], [0, 4]])
    facts, questions = torch.randint(9, (2, 5, 4)), torch.randint(9, (2, 2, 4))
    together = model(facts, questions, times)
    alone = model(facts[1:, :4], questions[1:, 1:], times[1:, 1:])
    torch.testing.assert_close(together[1:, 1:], alone)
    alone = model(facts[:1, :2], questions[:1, :1], times[:1, :1])
    torch.testing.assert_close(together[:1, :1], alone)
    assert not torch.allclose(alone, model(facts[:1, :2], questions[:1, :1], times[:1, :1] - 1))


def test_the_compiled_cell_gives_the_same_gradients_at_any_batch_size(monkeypatch):
    from torch._dynamo.testing import CompileCounter

    counter = CompileCounter()
    compile_step = functools.partial(torch.compile, backend=counter, fullgraph=True)
    monkeypatch.setattr(dnc_model, "_compile", functools.cache(compile_step))
    torch.compiler.reset()
    for rows in (5, 7):
        inputs = torch.randint(9, (rows, 3, 4)), torch.randint(9, (rows, 2, 4))
        times, models = torch.randint(4, (rows, 2)), [small_model(compile_cell=n) for n in (0, 1)]
        gradients = [
            torch.autograd.grad(model(*inputs, times).square().sum(), list(model.parameters()))
            for model in models
        ]
        torch.testing.assert_close(*gradients)
        assert models[1].compile_cell
    # One graph writes and one only reads. An older PyTorch may first make each for one size.
    assert 2 <= counter.frame_count <= (2 if torch.__version__ >= "2.13" else 4)
    torch.compiler.reset()


def test_a_run_resumes_rewinds_and_is_checked_and_probed(tmp_path, data, beginner, cli):
    steps = trainer_by_name(tmp_path / "run", **options(data, train_steps=14)).iterate()
    assert [next(steps).number for _ in range(5)][-1] == 5
    steps.close()
    cli("train", "--run-dir", tmp_path / "run")
    toys.assert_identical(toys.weights(tmp_path / "run"), toys.weights(beginner.path))
    moment = glassrun.debug.rewind(beginner, 9)
    assert len(moment.examples) == len(moment.batch["facts"])
    assert glassrun.debug.check(beginner).findings == []
    shown = cli("probe", "--run-dir", beginner.path, "memory", "read_weights").stdout
    assert "x [1, 6, 32]" in shown and "read_weights" in shown


def test_the_example_draws_what_a_question_reads(run, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "reads.png"
    monkeypatch.setattr("sys.argv", ["", str(run.path), STORY, "--output", str(picture)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/story_memory.py"))
    assert capsys.readouterr().out == "park\n" and Image.open(picture).width > 300
