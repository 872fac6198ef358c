"""Each stored example leads back to the user's own file."""

import json
import warnings

import numpy as np
import pytest
from PIL import Image

import glassrun
from glassrun._data.readers.places import Places
from glassrun._data.spreads import far_columns, spread_of


def places(records):
    own = Places(glassrun.InputReader(records, batch_size=1))
    return [own.of(number) for number in range(len(records))]


def test_a_tables_row_has_its_line_its_identifier_and_all_its_digits(tmp_path):
    rows = [f"A{n},{n},{1234567.891 + n},{'ab'[n % 2] if n % 10 else ''}" for n in range(300)]
    lines = ["Exported on Monday", "", "order_id,n,amount,label", *rows[:50], "", *rows[50:]]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with warnings.catch_warnings(action="ignore"):
        splits = glassrun.datagen("table", tmp_path, source=tmp_path / "t.csv", shard_bytes=2000)
    assert len(splits["train"].paths) > 2
    for records in splits.values():
        for number, origin in enumerate(places(records)):
            name, n, amount, _ = lines[origin.number - 1].split(",")
            assert (origin.file, origin.unit, records[number]["n"]) == ("t.csv", "line", int(n))
            assert origin.cells == {"order_id": name, "amount": float(amount)}


def test_a_picture_has_its_file_and_an_array_its_index(tmp_path):
    for number in range(20):
        (folder := tmp_path / "pets" / ["cats", "büffel"][number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        pixels = np.random.default_rng(number).integers(256, size=(8, 8), dtype="uint8")
        Image.fromarray(pixels).save(folder / f"{number}.png")
    for records in glassrun.datagen("image_folder", tmp_path, source=tmp_path / "pets").values():
        for number, origin in enumerate(places(records)):
            assert (records[number]["image"][..., 0] == Image.open(tmp_path / str(origin))).all()
    x = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(40) % 2)
    for records in glassrun.datagen("arrays", tmp_path, source=tmp_path / "a.npz").values():
        rows = [origin.number for origin in places(records)]
        assert (records.batch(range(len(records)))["x"] == x[rows]).all()


def test_a_pair_of_sentences_has_its_file_and_line(tmp_path):
    (folder := tmp_path / "pairs").mkdir()
    for name in "ab":
        lines = (f"{name} {n}\tx" if n % 7 else "" for n in range(1, 31))
        (folder / f"{name}.tsv").write_text("\n".join(lines))
    splits = glassrun.datagen("translate", tmp_path, source=folder, vocabulary="characters")
    vocabulary = glassrun.Vocabulary.load(tmp_path / "translate/assets")
    for records in splits.values():
        for number, origin in enumerate(places(records)):
            name, line = vocabulary.decode(records[number]["inputs"].tolist()).split()
            assert str(origin) == f"{name}.tsv, line {line}"


CHANGES = {
    "shifted": (lambda x: x + 1.5, "is mostly"),
    "in other units": (lambda x: x * 100, "is mostly"),
    "a few codes": (lambda x: np.where(x > 1.5, 9999, x), "is far outside its range"),
    "filled in": (lambda x: np.where(x > 1.2, -5, x), "is far outside its range"),
    "gone": (lambda x: x * np.nan, "is missing in 100% of the rows, and was in 0%"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_column_that_is_far_off_is_named_and_a_like_one_is_not(change):
    rng = np.random.default_rng(0)
    draws = {
        "normal": lambda count: rng.normal(size=count),
        "long tail": lambda count: rng.lognormal(0, 2, count),
        "mostly 0": lambda count: (rng.random(count) < 0.05) * rng.exponential(1000, count),
        "words": lambda count: rng.choice(np.array(["a", "b", "c"], object), count),
    }
    spreads = {name: json.loads(json.dumps(spread_of(draw(3000)))) for name, draw in draws.items()}
    for count in (1, 5, 30, 300, 3000):
        assert not [*far_columns(spreads, {name: draw(count) for name, draw in draws.items()})]
    sample = {
        "normal": CHANGES[change][0](draws["normal"](500)),
        "words": np.full(500, "c", object),
    }
    far = dict(far_columns(spreads, sample))
    assert CHANGES[change][1] in far["normal"] and far["words"].startswith("is 'c' in 100%")


def test_predict_warns_of_a_file_in_other_units(tmp_path, cli):
    rng = np.random.default_rng(0)
    for name, scale in (("a", 1), ("b", 1), ("c", 100)):
        rows = (
            f"{scale * rng.normal(1.7, 0.1):.2f},{rng.normal():.2f},{n % 2}" for n in range(400)
        )
        (tmp_path / f"{name}.csv").write_text("\n".join(["height,z,label", *rows]))
    glassrun.datagen("table", tmp_path, source=tmp_path / "a.csv")
    names = {"problem": "table", "model": "linear", "data_dir": tmp_path, "check": False}
    run = glassrun.train(run_dir=tmp_path / "run", train_steps=1, **names)
    like, far = (
        cli("predict", "--run-dir", run.path, "--input", tmp_path / f"{k}.csv") for k in "bc"
    )
    assert "warning" not in like.stderr and "'z'" not in far.stderr
    assert "'height' is mostly 15" in far.stderr and "and was 1.5" in far.stderr
