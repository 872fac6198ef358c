import gzip
import io
import tarfile

import pytest

from glassrun import Feature, Vocabulary
from glassrun._data.info import Dataset
from glassrun.records import RecordWriter


@pytest.fixture
def make(cli, tmp_path, monkeypatch):
    """Run datagen in a folder of the given files, and return the command's result."""
    monkeypatch.chdir(tmp_path)

    def run(problem, flags="", files=(), status=0):
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return cli(
            "datagen", "--data_dir=data", "--problem", problem, *flags.split(), status=status
        )

    return run


def texts(problem, split, name="targets"):
    dataset = Dataset("data", problem)
    vocabulary, records = Vocabulary.load(dataset.info.assets), dataset.records(split)
    rows = [records[index][name].tolist() for index in range(len(records))]
    assert all(row.index(vocabulary.eos_id) == len(row) - 1 for row in rows)
    return [vocabulary.decode(row) for row in rows]


def write_shard(path, rows):
    with RecordWriter(path, {"targets": Feature("int64", (None,))}) as writer:
        for row in rows:
            writer.write({"targets": row})


def test_the_penn_treebank_has_its_standard_sizes(make, real_data):
    make("languagemodel_ptb10k", f"--tmp_dir {real_data / 'ptb'}")
    dataset = Dataset("data", "lmptb_10k")
    tokens = [dataset.records(split).lengths("targets").sum() for split in dataset.info.sizes]
    assert tokens == [929_589, 73_760, 82_430]
    vocabulary = Vocabulary.load(dataset.info.assets)
    assert len(vocabulary) == 10_001
    assert vocabulary.encode("the") != [vocabulary.pad_id]


def test_the_penn_treebank_is_read_from_its_archive(make, tmp_path):
    with tarfile.open(tmp_path / "simple-examples.tgz", "w:gz") as archive:
        for name in ("train", "valid", "test"):
            member = tarfile.TarInfo(f"./simple-examples/data/ptb.{name}.txt")
            member.size = 6
            archive.addfile(member, io.BytesIO(b" a b \n"))
    make("lmptb_characters", "--source simple-examples.tgz")
    assert texts("lmptb_characters", "test") == ["a b"]
    assert Dataset("data", "lmptb_characters").records("test").lengths("targets").tolist() == [4]
    result = make("lmptb_10k", "--tmp_dir raw", {"raw/ptb.train.txt": "a"}, status=1)
    assert "lacks ptb.valid.txt and ptb.test.txt" in result.stderr


def test_held_out_text_stays_out_of_the_vocabulary_and_its_unknown_words_are_counted(make):
    files = {"book/1.txt": "a b\n" * 38, "book/2.txt": "a c c\nb d", "book/.notes": "e"}
    result = make("text", "--source book --vocabulary words", files)
    assert texts("text", "train") == ["a b"] * 38
    assert texts("text", "eval") == ["a <unk> <unk>", "b <unk>"]
    assert "eval: 7 tokens, 3 unknown" in result.stderr


def test_files_named_for_splits_go_to_them(make):
    make(
        "text", "--source raw/*.txt", {f"raw/{name}.txt": name for name in ("train", "dev", "test")}
    )
    found = [texts("text", split) for split in ("train", "eval", "test")]
    assert found == [["train"], ["dev"], ["test"]]


@pytest.mark.parametrize(
    "flags",
    ["--source raw/a.en --target raw/a.de", "--source raw --languages en,de", "--source a.tsv"],
)
def test_pairs_stay_aligned_in_any_layout_and_encoding(make, flags):
    sources, targets = ["one\u2028two", "", "three", "four"], ["eins", "leer", "drei\x85", "vier"]
    files = {
        "raw/a.en": "\r\n".join(sources).encode("utf-16"),
        "raw/a.de": gzip.compress("\n".join([*targets, ""]).encode("utf-8-sig")),
        "a.tsv": "".join(f"{a}\t{b}\n" for a, b in zip(sources, targets, strict=True)),
    }
    make("translate", flags, files)
    for name, expected in (("inputs", sources), ("targets", targets)):
        assert texts("translate", "train", name) + texts("translate", "eval", name) == expected


@pytest.mark.parametrize(
    ("problem", "flags", "message"),
    [
        ("translate", "--source three --target five", "three has 3 lines and five has 5"),
        ("translate", "--source three", "three, line 1, has 1 column"),
        ("translate", "--source three --target three --eval-target five", "--eval-source"),
        ("translate", "--source three --languages en,de", "no .en or .en.gz file"),
        ("text", "--source empty", "holds 0 line"),
        ("text", "--source absent", "no file at absent"),
        ("text", "--source five --vocabulary word", "words, characters, bytes, subwords or a file"),
        ("tensor2tensor", "--source five", "no shard"),
    ],
)
def test_unusable_sources_are_explained(make, problem, flags, message):
    files = {"three": "a\n" * 3, "five": "b\n" * 5, "empty": ""}
    assert message in make(problem, flags, files, status=1).stderr


@pytest.mark.parametrize(
    ("problem", "solve"),
    [
        ("copy", lambda digits: digits),
        ("reverse", lambda digits: digits[::-1]),
        ("sort", lambda digits: "".join(sorted(digits))),
        ("addition", lambda digits: str(sum(map(int, digits[::-1].split("+"))))[::-1]),
    ],
)
def test_algorithmic_answers_are_right_and_splits_share_no_question(make, problem, solve):
    name = f"algorithmic_{problem}"
    make(name, "--train-examples 800 --max-length 3")
    questions = texts(name, "train", "inputs")
    assert texts(name, "train") == [" ".join(solve(one.replace(" ", ""))) for one in questions]
    assert not set(questions) & {*texts(name, "eval", "inputs"), *texts(name, "test", "inputs")}


def test_an_id_outside_the_vocabulary_names_its_file_and_record(make, tmp_path):
    write_shard(tmp_path / "lm-train-00000-of-00001", [[2, 1], [3, 1]])
    write_shard(tmp_path / "lm-dev-00000-of-00001", [[2, 1], [2, 1], [3, 4, 1]])
    result = make("tensor2tensor", "--source .", {"v.tokens": "<pad>\n<EOS>\nUNK\na\n"}, status=1)
    assert "lm-dev-00000-of-00001, record 2: the feature 'targets' holds the id 4" in result.stderr


def test_real_tensor2tensor_shards_train_in_place(make, cli, real_data, tmp_path):
    shard = real_data / "tfrecords/trax--translate_ende_wmt32k-train-00000-of-00001"
    vocabulary = real_data / "vocab/trax--vocab.translate_ende_wmt32k.32768.subwords"
    make("tensor2tensor", f"--source {shard} --eval-source {shard} --vocabulary {vocabulary}")
    assert not list(tmp_path.rglob("*.tfrecord"))
    hparams = "hidden_size=8,filter_size=8,num_hidden_layers=1"
    flags = "--problem tensor2tensor --model transformer --data-dir data --run-dir run"
    cli("train", *flags.split(), "--hparams", hparams, "--train-steps", 2, "--eval-every", 0)
    result = cli("decode", "--run-dir", "run", "--split", "eval", "--max-new-tokens", 2)
    assert result.stdout.count("\n") == 10


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ('"Say ""hi"""\tx\nplain\tx\n', ['Say "hi"', "plain"]),
        ('"one"\t"x"\n"two"\t"x"\n', ["one", "two"]),
        ('"Hello."\tx\nplain\tx\n', ['"Hello."', "plain"]),
        ('"Say ""hi"""\tx\nSay "hi"\tx\n', ['"Say ""hi"""', 'Say "hi"']),
        ("one\tx\t\n\t\t\ntwo\tx\t\n", ["one", "two"]),
        ("cafe\u0301\tx\ncaf\u00e9\tx\n", ["caf\u00e9", "caf\u00e9"]),
    ],
)
def test_a_tsv_reads_alike_from_a_spreadsheet_and_from_a_corpus(make, saved, expected):
    make("translate", "--source a.tsv --eval-source a.tsv --vocabulary bytes", {"a.tsv": saved})
    assert texts("translate", "train", "inputs") == expected


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "newsdev2013.txt", "newstest2014.txt"),
        ("train/a.txt", "valid/a.txt", "testset/a.txt"),
    ],
)
def test_splits_are_told_by_the_names_of_files_or_folders(make, tmp_path, names):
    (tmp_path / "raw").mkdir()
    files = {f"raw/{name}": text for name, text in zip(names, "abc", strict=True)}
    result = make("text", "--source raw --vocabulary bytes", files | {"raw/README.md": "notes"})
    assert [texts("text", split) for split in ("train", "eval", "test")] == [["a"], ["b"], ["c"]]
    assert f"'test' is read from raw/{names[2]}" in result.stderr


def test_missing_shards_and_padded_or_packed_targets_are_reported(make, tmp_path):
    write_shard(tmp_path / "lm-train-00003-of-00010", [[3, 1], [3, 1, 0], [3, 1, 3, 1], [3], [1]])
    write_shard(tmp_path / "lm-dev-00000-of-00001", [[2, 1]])
    notices = make("t2t", "--source .", {"v.tokens": "<pad>\n<EOS>\nUNK\na\n"}).stderr
    assert "'train' has only 1 of its 10 shards" in notices
    assert "3 of 5 records" in notices and "00010, record 1." in notices
    assert notices.count("records have targets") == 1


def test_shards_whose_inputs_are_a_lone_padding_id_model_language(make, tmp_path):
    with RecordWriter(tmp_path / "lm-train-00000-of-00001") as writer:
        for _ in range(2):
            writer.write({"inputs": [0], "targets": [3, 1]})
    make("t2t", "--source .", {"v.tokens": "<pad>\n<EOS>\nUNK\na\n"})
    assert list(Dataset("data", "tensor2tensor").info.features) == ["targets"]


def test_a_lone_shard_is_not_evaluated_on_what_it_trains_on(make, tmp_path):
    write_shard(tmp_path / "lm-train-00000-of-00001", [[2, 1]] * 38 + [[3, 1]] * 2)
    make("t2t", "--source .", {"v.tokens": "<pad>\n<EOS>\na\nb\n"})
    assert texts("tensor2tensor", "train") == ["a"] * 38
    assert texts("tensor2tensor", "eval") == ["b"] * 2


def test_a_lone_dev_shard_is_said_to_stand_in_for_training(make, tmp_path):
    write_shard(tmp_path / "lm-dev-00000-of-00001", [[2, 1]] * 2)
    flags = "--source lm-dev-00000-of-00001 --vocabulary v.tokens"
    said = make("tensor2tensor", flags, {"v.tokens": "<pad>\n<EOS>\na\n"}).stderr
    assert "There is no train shard" in said and "no dev shard" not in said
