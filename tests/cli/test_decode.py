import gzip
import io
import json
import math
import shutil
import subprocess
import sys

import pytest
import sacrebleu
import toys

from glassrun import GlassrunError, GlassrunWarning, Run, Vocabulary
from glassrun._cli.main import main

STORY = "the cat sat down\na dog ran off\n"
SMALL = "hidden_size=32,filter_size=64,num_hidden_layers=1,dropout=0,embedding_dropout=0"


def trained(folder, datagen, train):
    data = ["--data_dir", str(folder / "data")]
    run = ["--output_dir", str(folder / "run")]
    for arguments in (
        ["datagen", *data, *datagen],
        ["train", "--no-check", *data, *run, *train.split()],
    ):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
    return folder / "run"


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    """A run that knows two sentences by heart, with its data gone."""
    folder = tmp_path_factory.mktemp("language_model")
    (folder / "story.txt").write_text(STORY * 100)
    run = trained(
        folder,
        ["--problem=text", "--source", str(folder / "story.txt"), "--vocabulary=words"],
        "--problems=text --model=attention_lm --hparams_set=attention_lm_quick --train_steps=100 "
        f"--hparams={SMALL},batch_size=130,max_length=13,learning_rate=0.02",
    )
    shutil.rmtree(folder / "data")
    return run


@pytest.fixture(scope="module")
def reverser(tmp_path_factory):
    return trained(
        tmp_path_factory.mktemp("reverser"),
        ["--problem=algorithmic_reverse", "--max-length=4", "--train-examples=2000"],
        "--problem=algorithmic_reverse --hparams_set=transformer_quick --train_steps=250 "
        f"--eval_every=250 --hparams={SMALL},batch_size=256,softmax_share=1,learning_rate=0.02",
    )


@pytest.fixture
def piped(cli, monkeypatch):
    def run(text, *arguments, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return cli(*arguments, **options)

    return run


def test_a_language_model_continues_each_line_of_a_file(cli, language_model, tmp_path):
    (tmp_path / "in").write_bytes("the cat\r\nzebra dog ran\r\n\r\na dog ran off".encode("utf-16"))
    flags = ["--decode_from_file", tmp_path / "in", "--decode_to_file", tmp_path / "out"]
    result = cli("decode", "--output_dir", language_model, *flags)
    first, second, unprompted, last = (tmp_path / "out").read_text().splitlines()
    assert [first, second, last] == ["the cat sat down", "zebra dog ran off", "a dog ran off"]
    assert unprompted in STORY.splitlines()
    assert "1 unknown token" in result.stderr


def test_samples_need_no_prompt_and_follow_the_seed(cli, language_model):
    def sample(*flags):
        return cli("decode", "--run-dir", language_model, "--samples", 20, *flags).stdout

    assert sample("--seed", 1) == sample("--decode_hparams", "seed=1,batch_size=3") != sample()
    assert set(sample("--top-p", 0.9).splitlines()) == set(STORY.splitlines())


def test_score_gives_each_line_its_probability(piped, language_model):
    text = "the cat sat down\ndown sat cat the\n\n"
    lines = piped(text, "score", "--run-dir", language_model).stdout.splitlines()
    known, scrambled, blank = ([float(cell) for cell in line.split("\t")] for line in lines)
    assert scrambled[0] < -10 < -2 < known[0] < 0
    assert known[1:] == pytest.approx([math.exp(-known[0] / 5), 5], abs=1e-3)
    assert blank[2] == 1


def test_translation_keeps_order_and_blank_lines(piped, reverser):
    result = piped("1 2 3 4\n\n7 5\n9 0 4\n", "decode", "--run-dir", reverser)
    assert result.stdout == "4 3 2 1\n\n5 7\n4 0 9\n"


def test_n_best_lists_stay_on_one_line_with_the_scores_that_score_gives(piped, reverser):
    flags = ["--run-dir", reverser, "--n-best", 3, "--scores", "--decode_hparams", "alpha=0"]
    cells = piped("1 2 3", "decode", *flags).stdout.rstrip("\n").split("\t")
    texts, scores = cells[::2], [float(cell) for cell in cells[1::2]]
    assert texts[0] == "3 2 1" and len(set(texts)) == 3
    pairs = "".join(f"1 2 3\t{text}\n" for text in texts)
    scored = piped(pairs, "score", "--run-dir", reverser, "--json").stdout.splitlines()
    assert [json.loads(line)["log_prob"] for line in scored] == pytest.approx(scores, abs=1e-3)


def test_eval_reports_the_metrics_of_what_decode_writes(cli, reverser):
    run = Run(reverser)
    vocabulary, records = Vocabulary.load(run.data.assets), run.records("test")
    references = [vocabulary.decode(records[index]["targets"]) for index in range(len(records))]
    decoded = cli("decode", "--run-dir", reverser, "--split", "test").stdout.splitlines()
    results = json.loads(cli("eval", "--run-dir", reverser, "--split", "test", "--json").stdout)
    same = sum(a == b for a, b in zip(decoded, references, strict=True)) / len(references)
    assert results["exact_match"] == same > 0.8
    assert results["bleu"] == pytest.approx(sacrebleu.corpus_bleu(decoded, [references]).score)


@pytest.mark.parametrize("name", ["attention_lm_quick", "lstm_lm_base", "transformer_quick"])
def test_a_text_run_resumes_exactly_and_its_average_decodes(cli, tmp_path, name):
    data = ("--problem=text", "--data-dir", tmp_path / "data")
    if name == "transformer_quick":
        data = ("--problem=algorithmic_sort", *data[1:])
        cli("datagen", *data, "--train-examples=60")
    else:
        (tmp_path / "story.txt").write_text(STORY * 10)
        cli("datagen", *data, "--source", tmp_path / "story.txt", "--vocabulary=words")
    hparams = "--hparams=hidden_size=16,batch_size=48,max_length=12"
    hparams += ",num_hidden_layers=1,filter_size=16" * (name != "lstm_lm_base")
    train = ("train", *data, "--hparams-set", name, hparams, "--train-steps=14", "--eval-every=0")
    cli(*train, "--no-check", "--save-every=5", "--run-dir", tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    for step in (10, 14):
        shutil.rmtree(Run(tmp_path / "resumed").checkpoint(step))
    assert "from step 5" in cli("train", "--run-dir", tmp_path / "resumed").stderr
    toys.assert_identical(toys.weights(tmp_path / "resumed"), toys.weights(tmp_path / "whole"))

    (tmp_path / "lines.txt").write_text("1 2\n" if name == "transformer_quick" else "the cat\n")
    cli("average", "--run-dir", tmp_path / "whole")
    decode = (
        "decode",
        "--run-dir",
        tmp_path / "whole",
        "--input",
        tmp_path / "lines.txt",
        "--scores",
    )
    averaged, latest = (cli(*decode, "--checkpoint", one).stdout for one in ("average", "latest"))
    assert averaged.count("\n") == 1 and averaged != latest


def test_sample_decodes_reach_tensorboard(reverser):
    events = b"".join(path.read_bytes() for path in (reverser / "train").glob("*tfevents*"))
    assert b"samples/text_summary" in events and b"    output: " in events


def test_data_with_another_vocabulary_of_the_same_size_is_refused(cli, language_model, tmp_path):
    (tmp_path / "other.txt").write_text(STORY.replace("cat", "cow") * 100)
    data = ["--data-dir", tmp_path / "data"]
    cli(
        "datagen", "--problem=text", "--vocabulary=words", "--source", tmp_path / "other.txt", *data
    )
    for command in (["eval"], ["decode", "--split=eval"]):
        assert "vocabulary" in cli(*command, "--run-dir", language_model, *data, status=1).stderr


def test_interactive_answers_before_the_input_ends(spawn, reverser):
    process = spawn(
        "-m", "glassrun", "decode", "--run-dir", reverser, "--interactive", stdin=subprocess.PIPE
    )
    for question in ("1 2", "5 6 7"):
        print(question, file=process.stdin, flush=True)
        assert process.stdout.readline() == question[::-1] + "\n"
    process.stdin.close()
    assert process.wait() == 0


def test_a_failure_leaves_the_output_file_as_it_was(cli, reverser, tmp_path):
    (tmp_path / "in").write_bytes(b"1 2\n\x81\n")
    (tmp_path / "out").write_text("earlier")
    flags = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    assert "line 2" in cli("decode", "--run-dir", reverser, *flags, status=1).stderr
    assert (tmp_path / "out").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("decode --decode_hparams beam=2", "Did you mean 'beam_size'"),
        ("decode --samples 2", "needs a language model"),
        ("decode --split eval --interactive", "Give one of them"),
        ("score", "line 1, has 0 tabs"),
    ],
)
def test_mistakes_are_explained(piped, reverser, arguments, message):
    assert message in piped("1 2\n", *arguments.split(), "--run-dir", reverser, status=1).stderr


OWN_MODEL = """
import glassrun
from torch import nn

class Placed(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.words, self.places = nn.Embedding(size, size), nn.Embedding(256, size)

    def forward(self, inputs):
        return self.words(inputs) + self.places.weight[: inputs.shape[1]] / 100

@glassrun.register_model("placed")
class Recipe(glassrun.Recipe):
    def build(self):
        return Placed(len(glassrun.Vocabulary.load(self.data.assets)))
"""


@pytest.mark.filterwarnings("default:1 line.* context of 256")
def test_a_model_of_the_users_own_decodes_within_its_training_length(piped, tmp_path):
    (tmp_path / "placed.py").write_text(OWN_MODEL)
    (tmp_path / "story.txt").write_text(STORY * 100)
    run = trained(
        tmp_path,
        ["--problem=text", "--source", str(tmp_path / "story.txt"), "--vocabulary=words"],
        f"--problem=text --model=placed --import={tmp_path / 'placed.py'} --train_steps=30 "
        "--hparams=learning_rate=0.3 --eval_every=30",
    )
    result = piped("the " * 300 + "dog", "decode", "--run-dir", run)
    assert result.stdout.endswith("the the dog ran off\n")


def test_output_may_be_gzipped_and_never_replaces_the_input(cli, reverser, tmp_path):
    (lines := tmp_path / "lines.txt").write_text("1 2 3\n")
    decode = ("decode", "--run-dir", reverser, "--input", lines, "--output")
    assert "replace the input" in cli(*decode, lines, status=1).stderr
    cli(*decode, tmp_path / "out.gz")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"3 2 1\n"


def test_a_warm_start_warns_of_another_vocabulary(cli, language_model, tmp_path):
    (tmp_path / "other.txt").write_text(STORY.upper() * 20)
    data = ("--problem=text", "--data-dir", tmp_path / "data")
    train = ("train", *data, "--model=attention_lm", "--hparams", SMALL, "--train-steps=1")
    train += ("--no-check", "--eval-every=0")
    for name, vocabulary in {"other": "words", "same": language_model}.items():
        cli("datagen", *data, "--source", tmp_path / "other.txt", "--vocabulary", vocabulary)
        notices = cli(*train, "--run-dir", tmp_path / name, "--warm-start", language_model).stderr
        assert ("another vocabulary" in notices) == (name == "other")


def test_a_checkpoint_of_another_vocabulary_of_the_same_size_is_refused(language_model, tmp_path):
    (tmp_path / "story.txt").write_text(STORY.replace("cat", "hen") * 100)
    other = trained(
        tmp_path,
        ["--problem=text", "--source", str(tmp_path / "story.txt"), "--vocabulary=words"],
        f"--hparams_set=attention_lm_quick --train_steps=1 --eval_every=0 --hparams={SMALL}",
    )
    with pytest.raises(GlassrunError, match="another vocabulary"):
        Run(language_model).load(step=Run(other).checkpoint())
    shutil.copytree(Run(other).checkpoint(), tmp_path / "copied")
    with pytest.warns(GlassrunWarning, match="trained on other data"):
        Run(language_model).load(step=tmp_path / "copied")


@pytest.mark.parametrize("run", ["language_model", "reverser"])
def test_an_export_runs_in_ctranslate2_alone(run, request, cli, piped, tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    run_dir, folder = request.getfixturevalue(run), str(tmp_path / "exported")
    export = ("export", "--run-dir", run_dir, "--format=ctranslate2", "--output", folder)
    assert "Leave out --length" in cli(*export, "--length=5", status=1).stderr
    cli(*export)
    if run == "reverser":
        (found,) = ctranslate2.Translator(folder).translate_batch([["1", "2", "3", "<EOS>"]])
        assert found.hypotheses[0] == ["3", "2", "1"]
    else:
        (found,) = ctranslate2.Generator(folder).generate_batch([["<EOS>", "a", "dog"]])
        assert found.sequences[0][-4:] == ["a", "dog", "ran", "off"]


def test_precision_reaches_the_engine_from_decode_eval_and_serve(reverser, cli, piped, monkeypatch):
    pytest.importorskip("ctranslate2")
    from glassrun._serving.serve import server
    from glassrun._tasks.decoding.engine import Engine

    searches, search = [], Engine.search
    monkeypatch.setattr(Engine, "search", lambda *given: searches.append(1) or search(*given))
    flags = ("--run-dir", reverser, "--precision=int8")
    assert piped("1 2 3\n", "decode", *flags).stdout == "3 2 1\n" and searches
    searches.clear()
    assert json.loads(cli("eval", *flags, "--json").stdout)["exact_match"] > 0.8 and searches
    searches.clear()
    monkeypatch.setattr(server, "_listen", lambda *_: sys.exit(0))
    cli("serve", *flags)
    assert searches


def test_decode_takes_the_names_that_the_run_was_trained_with(reverser, piped):
    flags = ("decode", "--output_dir", reverser, "--problems=algorithmic_reverse")
    same = ("--model=transformer", "--hparams_set=transformer_quick")
    assert piped("1 2 3\n", *flags, *same).stdout == "3 2 1\n"
    for other in ("--model=attention_lm", "--hparams_set=attention_lm_quick"):
        assert "for another" in piped("1\n", *flags, other, status=1).stderr
