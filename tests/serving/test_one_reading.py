"""A table's rows get the same answers from a file, a DataFrame, the server and the export."""

import csv
import json
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tiny_models
from fastapi.testclient import TestClient

import glassrun
from glassrun._serving.serve import app
from glassrun._serving.serve.answers import answers_of
from glassrun._serving.serve.batching import Batcher
from glassrun._serving.sources import task_of

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
QUICK = {"pretrained": "none", "hparams": "train_steps=20,members=2,hidden_sizes=[16]"}
LABELS = ["sold", "worth", "sold,rare"]


def cars(rng, count):
    """With values that one row alone leaves open: 150.000 km, and a day that could be a month."""
    frame = pd.DataFrame(
        {
            "Km": 1000 * rng.integers(10, 200, count),
            "price": rng.integers(8000, 20_000, count) / 8,
            "share": rng.integers(1, 40, count) / 4,
            "born": pd.Timestamp("1940-01-01")
            + pd.to_timedelta(rng.integers(18e3, size=count), "D"),
            "town": rng.choice(["Köln", "L'Aquila", "New York", "007"], count),
            "note": [
                " ".join(rng.choice(["it", "runs", "well", "has", "rust", "très"], 7))
                for _ in range(count)
            ],
        }
    )
    frame.loc[::9, "share"] = np.nan
    worth = frame["price"] - frame["Km"] / 200 + 5 * frame["born"].dt.day
    return frame.assign(
        worth=worth, sold=np.where(worth > 1300, "yes", "no"), rare=frame["Km"] > 15e4
    )


def written(frame, rng):
    """The cells in a dialect that is drawn at random."""
    point, group = rng.choice([".,", ",.", ", ", ".'"])
    marks = str.maketrans(".,", point + group)
    money, kms = rng.choice(["{} €", "${}", "{}"]), rng.choice(["{} km", "{}"])
    dates = rng.choice(["%d/%m/%y", "%m/%d/%y", "%d.%m.%Y", "%m-%d-%Y", "%d %b %y"])
    return frame.assign(
        Km=[kms.format(f"{one:,}".translate(marks)) for one in frame["Km"]],
        price=[money.format(f"{one:,.3f}".translate(marks)) for one in frame["price"]],
        share=["" if np.isnan(one) else f"{one}%".translate(marks) for one in frame["share"]],
        worth=[f"{one:.2f}".translate(marks) for one in frame["worth"]],
        born=frame["born"].dt.strftime(str(dates)),
    )


def assert_same(found, expected):
    found = pd.DataFrame(found).drop(columns=["row", "unseen"], errors="ignore")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_every_way_to_predict_reads_a_dialect_as_training_did(tmp_path, seed):
    rng = np.random.default_rng(seed)
    typed = cars(rng, 160)
    cells, label = written(typed, rng), LABELS[seed % 3]
    saved = {
        "index": False,
        "sep": str(rng.choice([*";\t,|"])),
        "encoding": str(rng.choice(["utf-16", "cp1252"])),
    }
    cells.to_csv(tmp_path / "all.csv", **saved)
    others = ",".join({"sold", "worth", "rare"} - {*label.split(",")})
    options = QUICK | ({} if label == "worth" else {"threshold": 0.3})
    run = glassrun.fit(
        tmp_path / "all.csv", label=label, ignore=others, run_dir=tmp_path / "run", **options
    )

    typed["share"] = [
        None if np.isnan(one) else f"{one}%" if one < 1 else one for one in typed["share"]
    ]
    expected = glassrun.predict_frame(run, typed)
    assert_same(glassrun.predict_frame(run, tmp_path / "all.csv"), expected)
    rows = np.flatnonzero(typed["born"].dt.day <= 12)[:4]
    expected, cells = (
        expected.iloc[rows].reset_index(drop=True),
        cells.iloc[rows].reset_index(drop=True),
    )
    cells = cells.assign(town=cells["town"].str.upper()).rename(columns=str.upper)
    for row in range(len(rows)):
        cells[row : row + 1].to_csv(tmp_path / "one.csv", **saved)
        found = glassrun.predict_frame(run, tmp_path / "one.csv")
        assert_same(found, expected[row : row + 1].reset_index(drop=True))
    assert_same(glassrun.predict_frame(run, cells), expected)
    answers = answers_of(run.load(), task_of(run), 1)
    with TestClient(app.create_app(answers, Batcher(answers, 64), {})) as client:
        served = client.post("/predict", json={"inputs": cells.to_dict("records")}).json()
    assert_same(served["results"], expected)
    if seed < 3:
        glassrun.export(run, tmp_path / "model", format="table")
        model = runpy.run_path(str(tmp_path / "model/predict.py"))["Model"](tmp_path / "model")
        assert_same(model.predict(cells), expected)
        assert_same(model.predict(typed.iloc[rows]), expected)


def test_an_export_needs_neither_glassrun_nor_torch_and_holds_no_rows(cli, tmp_path):
    source, encoder = (
        tiny_models.reviews(tmp_path / "a.csv"),
        tiny_models.text_encoder(tmp_path / "m"),
    )
    run = glassrun.fit(source, run_dir=tmp_path / "run", **QUICK | {"pretrained": encoder})
    cli("export", "--run-dir", run.path, "--format=table", "--output", tmp_path / "model")
    rows = [*csv.DictReader(source.read_text().splitlines())]
    program = (
        "import json, sys; sys.modules.update(glassrun=None, torch=None);"
        "from predict import Model; print(json.dumps(Model().predict(json.load(sys.stdin))))"
    )
    options = {"cwd": tmp_path / "model", "input": json.dumps(rows), "text": True}
    printed = subprocess.check_output([sys.executable, "-B", "-c", program], **options)
    assert_same(json.loads(printed), glassrun.predict_frame(run, source))
    held = b"".join(file.read_bytes() for file in (tmp_path / "model").iterdir())
    assert not any(row[run.data.kind.texts[0]].encode() in held for row in rows)


def test_empty_rows_keep_their_place_and_totals_get_no_answer(cli, tmp_path):
    frame = cars(np.random.default_rng(0), 60)[["Km", "price", "sold"]]
    run = glassrun.fit(frame, label="sold", run_dir=tmp_path / "run", **QUICK)
    lines = ["price,km,id", "10,1,a", "", ",,", "20,2,b", "30,3,c", ",,", "60,6,Total", ",,"]
    (tmp_path / "new.csv").write_text("\n".join(lines))
    said = cli(
        "predict", "--run-dir", run.path, "--input", tmp_path / "new.csv", "--keep-column=id"
    )
    found = [line.split(",")[:2] for line in said.stdout.splitlines()[1:]]
    assert found == [["0", "a"], ["1", ""], ["2", "b"], ["3", "c"]]
    assert "1 empty row" in said.stderr and "holds the totals" in said.stderr
