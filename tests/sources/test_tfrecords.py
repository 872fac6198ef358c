import dataclasses

import numpy as np
import pytest

from glassrun import Classification, Feature, GlassrunError
from glassrun._data.arrays.tfrecords import TFRecordsProblem
from glassrun.records import RecordWriter


def write(path, examples, features=None):
    with RecordWriter(path, features) as writer:
        for example in examples:
            writer.write(example)


def test_easy_tensorflows_files_are_used_in_place(make, tmp_path):
    image = np.repeat([10, 20, 30], 1024)
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        write(tmp_path / "in" / name, [{"image": image, "label": n % 2} for n in range(4)])
    info, splits = make(TFRecordsProblem(source=tmp_path / "in"))
    assert (info.input_shape, info.mean) == ((32, 32, 3), (10, 20, 30))
    assert info.sizes == {"train": 6, "eval": 2, "test": 4}
    assert splits["test"].paths == [str(tmp_path / "in/test_batch")]
    _, splits = make(
        TFRecordsProblem(source=tmp_path / "in", eval_source=tmp_path / "in/test_batch")
    )
    assert splits["train"].paths == [str(tmp_path / f"in/data_batch_{n}") for n in (1, 2)]


def test_tfds_files_bring_their_images_splits_and_class_names(make, tmp_path):
    image = Feature("uint8", (6, 6, 1), encoding="image")
    features = {"id": Feature("string"), "image": image, "label": Feature("int64")}
    for split, label in [("train", 2), ("validation", 0), ("test", -1)]:
        example = {"id": split, "image": np.ones((6, 6), np.uint8), "label": label}
        write(tmp_path / f"in/pets-{split}.tfrecord-00000-of-00001", [example] * 3, features)
    (tmp_path / "in/label.labels.txt").write_text("cat\ndog\neel\n")
    (tmp_path / "in/features.json").write_text("{}")
    info, _ = make(TFRecordsProblem(source=tmp_path / "in"))
    assert info.kind == Classification("image", "label", ("cat", "dog", "eel"))
    whole = dataclasses.replace(image, crop=False)
    assert (info.features["image"], info.sizes) == (whole, {"train": 3, "eval": 3})


@pytest.mark.parametrize(("files", "in_place"), [(1, False), (10, True)])
def test_files_that_name_no_split_are_split(make, tmp_path, files, in_place):
    for file, numbers in enumerate(np.split(np.arange(40), files)):
        rows = [{"x": n / 2, "side": "ab"[n % 2], "price": n / 4} for n in numbers]
        write(tmp_path / f"in/part-{file}", rows)
    info, splits = make(TFRecordsProblem(source=str(tmp_path / "in/part-*"), label="price"))
    assert (info.sizes, info.kind.categories) == ({"train": 32, "eval": 8}, {"side": ("a", "b")})
    assert sorted(2 * row["x"] for split in splits.values() for row in split) == [*range(40)]
    assert splits["eval"].paths[0].startswith(str(tmp_path / "in")) == in_place


def test_raw_bytes_of_no_obvious_shape_need_one(make, tmp_path):
    write(tmp_path / "a", [{"pixels": bytes(90), "label": n % 2} for n in range(9)])
    with pytest.raises(GlassrunError, match="90 raw bytes. Give their `shape`"):
        make(TFRecordsProblem(source=tmp_path / "a"))
    assert make(TFRecordsProblem(source=tmp_path / "a", shape="5,6,3"))[0].input_shape == (5, 6, 3)


def test_folders_tell_the_splits_and_one_without_labels_is_left_out(make, tmp_path):
    for split, count in (("train", 12), ("val", 6), ("test", 3)):
        label = {} if split == "test" else {"class": 1}
        rows = [{"x": n / 2, **dict.fromkeys(label, n % 2)} for n in range(count)]
        write(tmp_path / f"in/{split}/00.tfrec", rows)
    info, _ = make(TFRecordsProblem(source=str(tmp_path / "in/*/*.tfrec")))
    assert info.sizes == {"train": 12, "eval": 6}
