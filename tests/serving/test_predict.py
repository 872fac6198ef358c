import csv
import gzip
import io
import json
import os
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from quick_runs import FORMULA, TOWNS, people, train
from torch import nn

import glassrun
from glassrun import GlassrunError, GlassrunWarning, predict
from glassrun._data.arrays.arrays import ArraysProblem
from glassrun._data.tables import cells
from glassrun._serving.predict import writing
from glassrun._util.names import find
from glassrun.records import RecordWriter

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    return train(folder, people(folder), "linear", steps=60, learning_rate=0.1)


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return train(tmp_path_factory.mktemp("digits"), find("problem", "digits")(), "linear", steps=60)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    problem = find("problem", "linear")()
    return train(tmp_path_factory.mktemp("plane"), problem, "linear", steps=100, learning_rate=0.1)


def joined(batches):
    batches = list(batches)
    return {name: np.concatenate([one[name] for one in batches]) for name in batches[0]}


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def test_a_table_gives_classes_in_order_whatever_the_order_of_its_columns(table, tmp_path):
    towns = np.random.default_rng(0).choice(TOWNS, 700)
    lines = "".join(f"{n % 5},{town},extra,{20 + n % 50}\n" for n, town in enumerate(towns))
    path = written(tmp_path / "new.csv", f"income,town,note,age\n{lines}")
    found = joined(predict(table, path, top=5))
    each = [f"probability.{name}" for name in table.data.kind.classes]
    assert list(found) == ["row", "class", "probability", "class_2", "probability_2", *each]
    assert found["row"].tolist() == list(range(700))
    assert ((found["class"] == FORMULA) == (towns == "Rome")).all()
    np.testing.assert_allclose(found["probability"] + found["probability_2"], 1, rtol=1e-6)
    one_by_one = joined(predict(table, path, batch_size=1))
    np.testing.assert_allclose(one_by_one["probability"], found["probability"], rtol=1e-5)


def test_text_stays_text_in_a_spreadsheet_and_is_unchanged_in_json(table, cli, tmp_path):
    text = '@id,class,age,town,income\n=cmd(),007,30,Rome,1\n-5,"a\nb",,Oslo,2\n'
    path = written(tmp_path / "new.csv", text)
    command = (
        "predict",
        "--run-dir",
        table.path,
        "--input",
        path,
        "--keep-column=@id",
        "--keep-column=class",
    )
    assert [list(row.items())[:4] for row in rows_of(cli(*command).stdout)] == [
        [("row", "0"), ("'@id", "'=cmd()"), ("input.class", "007"), ("class", f"'{FORMULA}")],
        [("row", "1"), ("'@id", "-5"), ("input.class", "a\nb"), ("class", "no, not Rome")],
    ]
    cli(*command, "--output", tmp_path / "out.jsonl")
    first, _ = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (first["@id"], first["class"]) == ("=cmd()", FORMULA) and first["probability"] > 0.9


def test_an_unseen_category_is_handled_and_counted(table, tmp_path):
    text = "age,town,income\n30,Lima,1\n30,Oslo,1\n30,Kyiv,1\n"
    with pytest.warns(GlassrunWarning, match="'town' .* never saw in 2 of 3 rows, first 'Lima'"):
        found = joined(predict(table, written(tmp_path / "new.csv", text)))
    expected = table.load()(torch.tensor([[30.0, -1, 1]])).softmax(1).max().item()
    assert found["probability"][[0, 2]] == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age,income\n1,2\n", "lacks the column 'town'"),
        ("age,town,income\n1,Rome,2\n2,Rome,3\nold,Rome,2\n", "row 4, column 'age': 'old'"),
        ("age,town,income\n", "no rows"),
        ("", "empty"),
    ],
)
def test_a_bad_table_is_explained_and_the_old_output_kept(table, cli, tmp_path, text, message):
    path, output = written(tmp_path / "new.csv", text), written(tmp_path / "out.csv", "old")
    flags = ("--run-dir", table.path, "--input", path, "--output", output)
    assert message in cli("predict", *flags, status=1).stderr
    assert output.read_text() == "old" and len(list(tmp_path.iterdir())) == 2


def test_images_arrays_and_records_all_give_what_the_model_gives(digits, tmp_path):
    records = digits.records()
    images = records.batch(range(len(records)))["image"]
    chances, classes = digits.load()(torch.from_numpy(images)).softmax(1).max(1)
    (tmp_path / "pictures" / "inner").mkdir(parents=True)
    (tmp_path / "pictures" / "notes.txt").touch()
    files = [tmp_path / "pictures" / "inner" / f"{n:03}.png" for n in range(len(images))]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(image[..., 0]).convert("RGB").save(file)
    np.save(tmp_path / "x.npy", images[..., 0])
    np.savez(tmp_path / "lone.npz", anything=images.astype("float64"))
    np.savez(tmp_path / "named.npz", image=images, other=np.zeros(3))
    with RecordWriter(tmp_path / "unlabelled", {"image": records.features["image"]}) as writer:
        for image in images:
            writer.write({"image": image})
    (tmp_path / "packed").write_bytes(gzip.compress((tmp_path / "unlabelled").read_bytes()))
    names = ("pictures", "x.npy", "lone.npz", "named.npz", "unlabelled", "unlab*", "packed")
    for source in [*(tmp_path / name for name in names), images, {"image": torch.tensor(images)}]:
        found = joined(predict(digits, source))
        assert found["class"].tolist() == list(map(str, classes.tolist()))
        np.testing.assert_allclose(found["probability"], chances.detach(), rtol=1e-5)
    assert joined(predict(digits, tmp_path / "pictures"))["file"].tolist() == list(map(str, files))
    kept = joined(predict(digits, records.paths[0], keep_columns=["label"]))
    assert (kept["label"].astype(str) == kept["class"]).mean() > 0.85


def test_a_picture_of_another_size_is_fitted(digits, tmp_path):
    image = digits.records()[0]["image"][..., 0]
    Image.fromarray(image).resize((64, 64), Image.Resampling.NEAREST).save(tmp_path / "large.jpg")
    (found,), (expected,) = predict(digits, tmp_path / "large.jpg"), predict(digits, image[None])
    assert found["class"] == expected["class"]


def test_regression_gives_values_in_the_labels_units(plane, cli, tmp_path):
    np.save(tmp_path / "x.npy", [[1, 1, 0], [0, -1, 2], [np.inf, 0, 0]])
    command = ("predict", "--run-dir", plane.path, "--input", tmp_path / "x.npy")
    result = cli(*command, "--format=jsonl")
    values = [json.loads(line)["value"] for line in result.stdout.splitlines()]
    assert values[:2] == pytest.approx([0, 5], abs=0.1) and values[2] is None
    assert "1 rows are not finite" in result.stderr
    assert [row["value"] for row in rows_of(cli(*command).stdout)] == [*map(str, values[:2]), ""]


def test_a_row_without_finite_logits_gets_no_class(table):
    inputs = {"age": [np.inf, 30], "town": ["Oslo"] * 2, "income": [-np.inf, 1]}
    with pytest.warns(GlassrunWarning, match="1 rows are not finite"):
        assert joined(predict(table, inputs))["class"].tolist() == [None, "no, not Rome"]


def test_an_autoencoder_gives_reconstructions_by_column_and_codes(cli, tmp_path):
    run = train(tmp_path, people(tmp_path), "autoencoder", steps=150, code_size=5, hidden_sizes=[])
    path = written(tmp_path / "new.csv", "age,town,income\n30,Köln,1\n70,Rome,4\n")
    rows = rows_of(cli("predict", "--run-dir", run.path, "--input", path).stdout)
    inputs, model = torch.tensor([[30.0, 0, 1], [70, 2, 4]]), run.load()
    codes = [[float(row[f"code.{n}"]) for n in range(5)] for row in rows]
    torch.testing.assert_close(torch.tensor(codes), model.encode(inputs))
    assert [row["reconstruction.town"] for row in rows] == ["Köln", "Rome"]
    ages = [float(row["reconstruction.age"]) for row in rows]
    assert ages == pytest.approx(model(inputs)[:, 0].tolist())


def test_pictures_meet_a_model_whose_data_was_stored_channels_first(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 3, 5, 6), dtype=np.uint8)
    np.savez(tmp_path / "x.npz", x=images)
    run = train(tmp_path, ArraysProblem(source=tmp_path / "x.npz"), "autoencoder", steps=1)
    Image.fromarray(np.moveaxis(images[0], 0, -1)).save(tmp_path / "first.png")
    (found,), (expected,) = predict(run, tmp_path / "first.png"), predict(run, images[:1])
    assert found["reconstruction"].shape == (1, 3, 5, 6)
    np.testing.assert_allclose(found["reconstruction"], expected["reconstruction"], atol=1e-3)


def test_a_plain_module_takes_an_array_or_the_features_of_a_problem(tmp_path):
    model, points = nn.Sequential(nn.Linear(3, 2), nn.Dropout()), np.ones((300, 3))
    found = joined(predict(model, points))
    assert model.training
    np.testing.assert_allclose(found["output"], model[0](torch.ones(300, 3)).detach(), atol=1e-6)

    class Points(glassrun.Problem):
        features = {"x": glassrun.Feature("float32", (3,)), "y": glassrun.Feature("int64")}
        kind = glassrun.Classification("x", "y", ["left", "right"])

    np.savez(tmp_path / "x.npz", x=points, name=np.arange(300).astype(str))
    named = joined(predict(model, tmp_path / "x.npz", data=Points(), keep_columns=["name"]))
    assert set(named["class"]) == {["left", "right"][found["output"][0].argmax()]}
    assert named["name"][-1] == "299"
    with pytest.raises(GlassrunError, match="pass the problem as `data`"):
        predict(model, tmp_path / "x.npz")


def test_input_that_does_not_fit_the_model_is_explained(digits, plane, table, cli, tmp_path):
    text = written(tmp_path / "new.csv", "a,b\n1,2\n")
    Image.new("L", (8, 8)).save(tmp_path / "black.png")
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "two.npz", images=np.zeros((2, 8, 8)), labels=np.zeros(2))
    for run, source, message in [
        (digits, np.full((2, 8, 8, 1), 0.5), "uint8, which cannot hold"),
        (digits, np.zeros((8, 8, 1)), r"needs the shape \[8, 8, 1\]"),
        (digits, np.zeros((0, 8, 8, 1)), "no examples"),
        (digits, text, "is read as a table"),
        (digits, written(tmp_path / "bad.png", "no picture"), "bad.png"),
        (digits, tmp_path / "objects.npy", "no sound .npy"),
        (digits, tmp_path / "two.npz", "lacks the array 'image'"),
        (digits, tmp_path / "absent.csv", "No file matches"),
        (digits, plane.records().paths[0], "feature 'image'"),
        (plane, tmp_path / "black.png", "not uint8 pixels"),
        (table, {"age": [1], "town": ["Rome"], "income": [1, 2]}, "arrays of one length"),
    ]:
        with pytest.raises(GlassrunError, match=message):
            list(predict(run, source))
    command = ("predict", "--run-dir", table.path, "--input", text)
    assert "would replace the input" in cli(*command, "--output", text, status=1).stderr
    assert "Did you mean 'jsonl'" in cli(*command, "--format=json", status=1).stderr


def test_a_model_of_text_is_sent_to_decode():
    class Words(glassrun.Problem):
        kind = glassrun.LanguageModelling()

    with pytest.raises(GlassrunError, match="glassrun decode"):
        predict(nn.Identity(), "lines.txt", data=Words())


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such a name.")
def test_a_file_name_that_is_not_utf8_is_still_written(digits, cli, tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / os.fsdecode(b"caf\xe9.png"))
    (row,) = rows_of(cli("predict", "--run-dir", digits.path, "--input", tmp_path).stdout)
    assert row["file"].endswith("caf\\udce9.png")


@pytest.mark.filterwarnings("ignore:These columns lie far")
def test_memory_does_not_grow_with_the_number_of_rows(table, tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "_LETTERS_AT_ONCE", 20_000)

    def peak(rows):
        path = written(tmp_path / "new.csv", "age,town,income\n" + "30,Rome,1.5\n" * rows)
        blocks = writing.as_csv(predict(table, path))
        lines = next(blocks).count("\n")  # Opening the file takes buffers of a fixed size.
        tracemalloc.start()
        try:
            assert lines + sum(block.count("\n") + 1 for block in blocks) == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20_000) < 1.5 * peak(4000)


@pytest.mark.parametrize("command", ["predict", "export"])
def test_an_output_never_replaces_the_runs_own_files(cli, table, tmp_path, command):
    path = written(tmp_path / "new.csv", "age,town,income\n30,Rome,1\n")
    flags = ("--input", path) if command == "predict" else ("--format", "safetensors")
    output = ("--output", table.path / "run.json")
    assert "elsewhere" in cli(command, "--run-dir", table.path, *flags, *output, status=1).stderr
    assert glassrun.Run(table.path).config == table.config


def test_missing_numbers_are_counted_and_a_misleading_suffix_is_refused(cli, table, tmp_path):
    path = written(tmp_path / "new.csv", "age,town,income\n30,Rome,\n,Oslo,\n1,Oslo,2\n")
    command = ("predict", "--run-dir", table.path, "--input", path)
    assert "missing: 2 in 'income', 1 in 'age'." in cli(*command).stderr
    assert ".jsonl" in cli(*command, "--output", tmp_path / "out.parquet", status=1).stderr


def test_dicts_and_data_frames_give_what_a_file_gives(table, tmp_path):
    rows = [
        {"age": 30, "town": " Ko\u0308ln", "income": "1,5", "id": 7},
        {"age": None, "town": "Rome", "income": 2.125, "id": 8},
    ]
    path = written(tmp_path / "new.csv", "age,town,income\n30,Köln,1.5\n,Rome,2.125\n")
    expected = joined(predict(table, path))["probability"].tolist()
    for source in (rows, pd.DataFrame(rows)):
        found = joined(predict(table, source, keep_columns=["id"]))
        assert (found["probability"].tolist(), found["id"].tolist()) == (expected, [7, 8])
    with pytest.raises(GlassrunError, match="Row 2, field 'town': it is absent"):
        list(predict(table, [*rows, {"age": 1, "income": 1}]))


def test_later_dates_are_predicted_from_a_file_rows_or_arrays(tmp_path):
    lines = "".join(f"{day:02}/01/2024,{3.5 * day}\n" for day in range(2, 14) for _ in range(3))
    problem = glassrun.TableProblem(source=written(tmp_path / "old.csv", f"date,y\n{lines}"))
    run = train(tmp_path, problem, "linear", steps=200, learning_rate=0.1)
    for source in (
        written(tmp_path / "new.csv", "date\n02/03/2024\n"),  # the day first, as in training
        ["2 March 2024"],
        {"date": np.array(["2024-03-02"], "datetime64[D]")},
    ):
        assert joined(predict(run, source))["value"] == pytest.approx([3.5 * 62], rel=0.01)


def test_one_row_no_rows_and_the_missing_values_of_pandas(table):
    row = {"age": None, "town": "Rome", "income": 2}
    expected = joined(predict(table, [row]))["probability"].tolist()
    for source in (row, [row | {"age": pd.NA}], [row | {"age": pd.NaT}]):
        assert joined(predict(table, source))["probability"].tolist() == expected
    too_large = {"age": np.array([1e300]), "town": np.array(["Rome"]), "income": np.ones(1)}
    for model, source, message in [
        (table, [], "holds no examples"),
        (table, too_large, "'age' as float32, which cannot hold"),
        (table, "memory://bucket/new.csv.gz", "Only TFRecords are read from a URL"),
        (str(table.path), [row], "Give a glassrun.Run"),
    ]:
        with pytest.raises(GlassrunError, match=message):
            list(predict(model, source))
