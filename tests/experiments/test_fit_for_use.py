"""What people do with the model that `fit` makes."""

import json
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import tiny_models
from PIL import Image

import glassrun
from glassrun import GlassrunError, GlassrunWarning
from glassrun._experiments.fit import plans

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
SMALL = "hidden_sizes=[16],members=2,learning_rate=0.02"
TOWNS = {"Bern": -2, "Oslo": 0, "Rome": 2}


def customers(count, seed=0, towns=TOWNS):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(count, 3)).round(4), columns=["calls", "luck", "bill"])
    frame["town"] = rng.choice([*towns], count)
    risk = 2 * frame["calls"] + 0.7 * frame["bill"] + frame["town"].map(towns) / 2 - 2
    return frame.assign(status=np.where(risk + rng.logistic(size=count) > 0, "gone", "stays"))


def fit(frame, folder, **options):
    return glassrun.fit(frame, run_dir=folder, **{"label": "status", "hparams": SMALL, **options})


def scores(cli, run, *flags):
    said = cli("eval", "--run-dir", run.path, "--json", *flags)
    return json.loads(said.stdout) | {"said": said.stderr}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return fit(customers(800), tmp_path_factory.mktemp("fit") / "run")


def test_each_class_has_its_probability_under_the_frames_index(fitted):
    new = customers(50, 1).set_axis([f"c{n}" for n in range(50)])
    found = glassrun.predict_frame(fitted, new)
    assert found.index.equals(new.index)
    both = found[["probability.gone", "probability.stays"]]
    assert np.allclose(both.sum(axis=1), 1) and (both.max(axis=1) == found["probability"]).all()
    assert found["probability.gone"].corr(new["calls"]) > 0.7


def test_the_served_model_has_learnt_every_row_and_is_never_scored_on_them(cli, fitted):
    run = glassrun.Run(fitted.path)
    assert run.checkpoint().name == "all-rows"
    assert run.load().numbers.mean[0] == pytest.approx(customers(800)["calls"].mean(), abs=1e-6)
    with pytest.warns(GlassrunWarning, match="has learnt the split 'eval' too"):
        run.records("eval")
    assert scores(cli, run)["step"] == int(run.checkpoint("best").name)
    said = cli("eval", "--run-dir", run.path, "--checkpoint=all-rows", status=1)
    assert "has trained on 'eval'" in said.stderr


def test_training_on_puts_the_model_of_all_rows_out_of_use(tmp_path):
    run = fit(customers(60), tmp_path / "run", hparams=f"{SMALL},train_steps=5")
    glassrun.train(run_dir=run.path, train_steps=10)
    assert run.checkpoint() == run.checkpoint("best")


@pytest.mark.slow
def test_two_processes_fit_one_model_of_all_rows(spawn, tmp_path):
    customers(200).to_csv(tmp_path / "a.csv")
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    flags = (
        "--label=status",
        "--threshold=f1",
        "--run-dir=run",
        "--hparams",
        f"{SMALL},train_steps=20",
    )
    both = spawn(
        *torchrun, "--nproc-per-node=2", "-m", "glassrun", "fit", "a.csv", *flags, cwd=tmp_path
    )
    printed, said = both.communicate()
    assert both.returncode == 0 and printed.count("cross-validation (200") == 1, said
    run = glassrun.Run(tmp_path / "run")
    assert run.checkpoint().name == "all-rows" and run.data.thresholds


def test_a_bucket_gets_the_last_model_and_the_threshold(tmp_path, monkeypatch):
    quick, url = {"hparams": f"{SMALL},train_steps=20"}, f"memory://{tmp_path.name}/old"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "one"))
    fit(customers(200), url, threshold=0.3, **quick)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    run = glassrun.Run(url)
    assert run.checkpoint().name == "all-rows" and run.data.thresholds == {"gone": 0.3}
    new = fit(customers(200, 1), tmp_path / "new", warm_start=url, **quick)
    assert new.checkpoint().name == "all-rows"


def test_any_labelled_file_is_scored_whole(cli, fitted, tmp_path):
    new = customers(500, 2)
    right = (glassrun.predict_frame(fitted, new)["class"] == new["status"]).to_numpy()
    new.loc[:9, "status"] = "paused"
    new.assign(status=new["status"].str.title()).to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    found = scores(cli, fitted, "--input", tmp_path / "a.csv")
    assert (found["examples"], found["accuracy"]) == (500, pytest.approx(right[10:].sum() / 500))
    assert "10 examples have a class that the run lacks" in found["said"]
    assert "were trained on" not in found["said"]
    pd.concat([customers(800)[:30], customers(20, 3)]).to_parquet(tmp_path / "b.parquet")
    assert "30 of these 50" in scores(cli, fitted, "--input", tmp_path / "b.parquet")["said"]


@pytest.mark.filterwarnings("ignore:The model is no better")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("csv", {"label": "bill"}),
        ("csv", {"label": "bill,luck"}),
        ("csv", {"label": "big,odd"}),
        ("csv", {"label": "odd"}),
        ("jsonl", {"label": "tags", "tags": "|", "threshold": "f1"}),
        ("npz", {}),
        ("tfrecord", {}),
    ],
    ids=str,
)
def test_a_file_scores_as_it_does_as_the_test_split(cli, tmp_path, name, options):
    def save(seed):
        frame, path = customers(80, seed), tmp_path / f"{seed}.{name}"
        frame = frame.assign(big=np.where(frame["calls"] > 0, "yes", "no"), odd=frame.index % 2 * 7)
        x, y = frame[["calls", "bill"]].to_numpy("float32"), frame.index.to_numpy() % 3
        if name == "npz":
            np.savez(path, x=x, y=5 * y)
        elif name == "tfrecord":
            with glassrun.records.RecordWriter(path) as writer:
                for row, label in zip(x, y, strict=True):
                    writer.write({"x": row, "y": int(label)})
        elif name == "jsonl":
            tags = [["a", "b"][: n % 3] for n in range(80)]
            frame.assign(tags=tags).to_json(path, orient="records", lines=True)
        else:
            frame.to_csv(path, sep=";", decimal=",")
        return path

    quick = {"label": None, "hparams": f"{SMALL},train_steps=5", "test_source": save(1)}
    run = fit(save(0), tmp_path / "run", **quick | options)
    as_split, as_file = scores(cli, run, "--split=test"), scores(cli, run, "--input", save(1))
    assert as_file.pop("said") == as_split.pop("said") == "" and as_file == pytest.approx(as_split)
    if name in ("csv", "jsonl"):
        reasons = glassrun.predict_frame(run, save(1), reasons=True)
        assert {*reasons["reason"]} <= {*run.data.kind.input_names}


def test_a_warm_start_on_an_encoder_keeps_its_answers_and_names_its_text(tmp_path):
    source = tiny_models.reviews(tmp_path / "a.csv")
    encoder = tiny_models.text_encoder(tmp_path / "m")
    old = glassrun.fit(
        source, run_dir=tmp_path / "old", pretrained=encoder, hparams="train_steps=20"
    )
    options = {"warm_start": old, "hparams": "train_steps=1,learning_rate=1e-9"}
    new = glassrun.fit(source, run_dir=tmp_path / "new", **options)
    before, after = (glassrun.predict_frame(run, source, reasons=True) for run in (old, new))
    assert after["probability"].tolist() == pytest.approx(before["probability"].tolist(), abs=1e-4)
    assert after["reason"].mode()[0] == new.data.kind.texts[0]


def test_the_columns_that_matter_are_named_overall_and_for_each_row(fitted, caplog):
    caplog.set_level("INFO", "glassrun")
    fit(customers(800), fitted.path)
    listed = re.findall(r"^  (\w+) +[\d.]+%", caplog.text, re.MULTILINE)
    assert listed[0] == "calls" and {*listed[1:3]} == {"bill", "town"}
    rows = pd.DataFrame({"calls": [3, 0.0], "luck": 3.0, "bill": [0, -3.0], "town": "Oslo"})
    found = glassrun.predict_frame(fitted, rows, reasons=True)
    assert found[["class", "reason"]].values.tolist() == [["gone", "calls"], ["stays", "bill"]]
    assert found["effect"].tolist() == pytest.approx([6, 2.1], rel=0.5)


@pytest.mark.parametrize("goal", ["recall=0.9", "precision=0.9", "f1", 0.2])
def test_a_threshold_meets_its_goal_on_new_rows_in_every_command(cli, tmp_path, goal):
    hparams = f"{SMALL},train_steps=100"
    run = fit(customers(4000), tmp_path / "run", threshold=goal, hparams=hparams)
    (new := customers(4000, 5)).to_csv(tmp_path / "new.csv")
    found, true = glassrun.predict_frame(run, new), new["status"] == "gone"
    chosen = found["class"] == "gone"
    assert (chosen == (found["probability.gone"] > run.data.thresholds["gone"])).all()
    measured = {"recall": chosen[true].mean(), "precision": true[chosen].mean()}
    measured["f1"] = 2 / (1 / measured["recall"] + 1 / measured["precision"])
    results = scores(cli, run, "--input", tmp_path / "new.csv")
    assert {name: results[name] for name in measured} == pytest.approx(measured)
    if "=" in str(goal):
        assert measured[goal[:-4]] == pytest.approx(0.9, abs=0.06)
    else:
        assert run.data.thresholds["gone"] == pytest.approx(0.35 if goal == "f1" else 0.2, abs=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": "recall"}, "a goal such as recall=0.8"),
        ({"threshold": 1.5}, "between 0 and 1"),
        ({"threshold": "gon:f1"}, "Did you mean 'gone'"),
        ({"threshold": "f1", "label": "town"}, "two classes"),
    ],
)
def test_a_threshold_that_cannot_be_had_is_refused_before_training(tmp_path, options, message):
    with pytest.raises(GlassrunError, match=message):
        fit(customers(60), tmp_path / "run", **options)
    assert not (tmp_path / "run/checkpoints").exists()


def test_changed_data_never_gets_the_old_model(tmp_path):
    quick, path = {"hparams": f"{SMALL},train_steps=20"}, tmp_path / "a.csv"
    for source, folder in ((customers(60), tmp_path / "a"), (path, tmp_path / "b")):
        for _ in range(2):  # The same content, written later, is no change.
            customers(60).to_csv(path)
            fit(source, folder, **quick)
        customers(61).to_csv(path)
        with pytest.raises(GlassrunError, match="has changed since"):
            fit(path if source is path else customers(61), folder, **quick)


@pytest.mark.parametrize("rows", [400, 3000])
@pytest.mark.filterwarnings("ignore:These columns lie far")
def test_a_warm_start_keeps_each_reading_and_what_each_category_taught(tmp_path, rows):
    def save(frame, name):
        kms = [f"{10 + n % 90}.000" for n in range(len(frame))]
        frame.assign(km=kms).round(2).to_csv(tmp_path / name, sep="\t", decimal=",", index=False)
        return tmp_path / name

    old = fit(save(customers(rows), "old.tsv"), tmp_path / "old")
    later = customers(90, 1, {"Aarau": 0, "Rome": 2}).round({"calls": 0, "luck": 0, "bill": 0})
    later = pd.concat([customers(rows)[:60].round(2), later])
    options = {"label": None, "warm_start": old, "hparams": "train_steps=2,learning_rate=1e-9"}
    new = fit(save(later, "new.tsv"), tmp_path / "new", **options)
    assert new.data.kind.categories == {"town": ("Aarau", "Bern", "Oslo", "Rome")}
    assert new.data.notations == old.data.notations and new.data.medians["km"] >= 10_000
    probe = customers(200, 7).assign(km=50_000)
    before, after = (glassrun.predict_frame(run, probe)["probability.gone"] for run in (old, new))
    assert after.corr(before) > 0.98 and (after - before).abs().mean() < 0.04
    trained, held = (
        {(float(row["calls"]), float(row["luck"]), float(row["bill"])) for row in records}
        for records in (
            glassrun.Run(old.path).records("train"),
            glassrun.Run(new.path).records("eval"),
        )
    )
    assert not trained & held


def test_a_warm_start_keeps_a_class_that_the_new_rows_lack(tmp_path):
    quick = {"label": "town", "hparams": f"{SMALL},train_steps=2"}
    with warnings.catch_warnings(action="ignore"):
        old = fit(customers(90), tmp_path / "old", **quick)
    with pytest.warns(GlassrunWarning) as warned:
        new = fit(
            customers(90, 1, {"Oslo": 0, "Rome": 2}), tmp_path / "new", warm_start=old, **quick
        )
    assert "no example of 'Bern'" in str(warned[0].message) and new.data.kind.classes == (*TOWNS,)


def test_the_types_of_pandas_are_read_alike_by_fit_and_predict(tmp_path):
    frame = customers(60).assign(
        band=lambda rows: pd.cut(rows["luck"], 3),
        month=pd.period_range("2020-01", periods=60, freq="M"),
        wait=pd.to_timedelta(np.arange(60) % 7 * 1800.5, "s"),
    )
    run = fit(frame, tmp_path / "run", hparams=f"{SMALL},train_steps=20")
    typed, texts = (glassrun.predict_frame(run, one) for one in (frame, frame.astype(str)))
    assert "month" in run.data.kind.dates and len(run.data.kind.categories["band"]) == 3
    pd.testing.assert_frame_equal(typed, texts)


def test_with_few_examples_the_model_is_no_worse_than_logistic_regression(tmp_path):
    def examples(count, seed):
        y = np.arange(count) % 4
        centres = np.random.default_rng(9).normal(size=(4, 100)) * 0.2
        return (centres[y] + np.random.default_rng(seed).normal(size=(count, 100))).astype("f4"), y

    (x, y), (new, truth) = examples(160, 0), examples(4000, 1)
    np.savez(tmp_path / "a.npz", x=x, y=y)
    run = glassrun.fit(tmp_path / "a.npz", run_dir=tmp_path / "run")
    ours = np.mean(glassrun.predict_frame(run, new)["class"].astype(int) == truth)
    weights = np.zeros((100, 4))
    for _ in range(2000):  # With scikit-learn's default penalty
        chances = np.exp(x @ weights)
        weights -= (x.T @ (chances / chances.sum(1, keepdims=True) - np.eye(4)[y]) + weights) / 300
    assert ours >= np.mean((new @ weights).argmax(1) == truth)


@pytest.mark.parametrize("planted", ["groups", "copies", "drift"])
def test_the_printed_score_holds_on_new_rows(tmp_path, caplog, planted):
    def rows(seed):
        rng, frame = np.random.default_rng(seed), customers(300, seed)
        if planted == "drift":
            days = pd.date_range(f"{2000 + 5 * seed}-01-01", periods=1500)
            frame, spells = customers(1500, seed).assign(day=days), np.arange(1500) // 50 % 2
            return frame.assign(status=np.where(spells, "gone", "stays"))
        frame = frame.assign(
            status=rng.choice(["gone", "stays"], 300), who=range(300 * seed, 300 * seed + 300)
        )
        frame = frame.loc[frame.index.repeat(5)].sample(frac=1, random_state=0)
        frame["luck"] += rng.normal(size=1500) * (1 if planted == "groups" else 0.01)
        return (
            frame.assign(who=frame["who"].map("k{}".format))
            if planted == "groups"
            else frame.drop(columns="who")
        )

    caplog.set_level("INFO", "glassrun")
    with warnings.catch_warnings(action="ignore"):
        run, new = fit(rows(0), tmp_path / "run"), rows(1)
        truth = np.mean(glassrun.predict_frame(run, new)["class"] == new["status"])
    printed = float(re.search(r"^  accuracy +([\d.]+)", caplog.text, re.MULTILINE)[1])
    # Three standard errors, for 300 customers
    assert printed == pytest.approx(truth, abs=0.12)
    assert ("drifts" in caplog.text) == (planted == "drift")


def test_pictures_are_neither_cropped_nor_mirrored(cli, tmp_path):
    rng = np.random.default_rng(0)
    for n in range(80):
        pixels = rng.integers(0, 60, (16, 64 + n % 3, 3)).astype("uint8")
        pixels[:, :8] += 150
        name = f"{'new' if n >= 60 else 'in'}/{['left', 'right'][n % 2]}"
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[:, :: (-1) ** n]).save(tmp_path / name / f"{n}.png")
    options = {"pretrained": "none", "hparams": "train_steps=60,batch_size=16,widths=[16,16]"}
    run = glassrun.fit(tmp_path / "in", run_dir=tmp_path / "run", **options)
    found = scores(cli, run, "--input", tmp_path / "new")
    assert (found["examples"], found["accuracy"]) == (20, 1)


def test_many_classes_get_a_smaller_ensemble_and_their_likeliest_five(tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "_MOST_OUTPUTS", 60)
    frame = pd.DataFrame({"a": np.arange(300) / 10, "y": [f"item{n // 10}" for n in range(300)]})
    run = glassrun.fit(frame, run_dir=tmp_path / "run", hparams="train_steps=20")
    columns = [*glassrun.predict_frame(run, frame)]
    assert run.config["hparams"]["members"] == 2 and columns[-2:] == ["class_5", "probability_5"]
