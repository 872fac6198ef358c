import pytest

from glassrun import find_splits


@pytest.mark.parametrize(
    ("train", "held_out", "test"),
    [
        ("train.csv", "val.csv", "test.csv"),
        ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"),
        ("TrainSet", "newsdev2014.de", "newstest2015.de"),
        ("data_batch_1", "validation", "test_batch"),
        ("train/0.tfrec", "dev/0.tfrec", "testing/0.tfrec"),
        ("test/train.txt", "test/eval.txt", "test/test2016.txt"),
    ],
)
def test_names_or_folders_tell_the_splits(train, held_out, test):
    paths = [f"runs/train/{name}" for name in (train, held_out, test)]
    assert find_splits(paths) == {"train": paths[:1], "eval": paths[1:2], "test": paths[2:]}


def test_names_mean_nothing_unless_one_is_for_training():
    assert find_splits(["test.txt", "strain.txt"]) == {"train": ["test.txt", "strain.txt"]}
    assert find_splits(["train.txt", "valley.txt"]) == {
        "train": ["train.txt"],
        None: ["valley.txt"],
    }
