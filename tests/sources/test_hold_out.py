"""Which rows datagen holds out, with no flag."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import glassrun
from glassrun import GlassrunError

DAYS = pd.date_range("2020-01-01", periods=1500)


@pytest.fixture
def split(tmp_path, make, caplog):
    """Each row's split, and the data's description. The label `y` tells the rows apart."""
    caplog.set_level("INFO", "glassrun")

    def split(frame, **options):
        frame.to_csv(tmp_path / "t.csv", index=False)
        info, splits = make(glassrun.TableProblem(source=tmp_path / "t.csv", **options))
        of_label = {float(row["y"]): name for name, rows in splits.items() for row in rows}
        return frame["y"].astype("float32").map(of_label), info

    return split


def noise(rows, columns=6, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, columns)).round(4)).add_prefix("c")
    return frame.assign(y=rng.normal(size=rows))


def repeated(frame, times, jitter=0.0, seed=1):
    """Shuffled, with the number of the row that each came from."""
    rng, many = np.random.default_rng(seed), frame.loc[frame.index.repeat(times)]
    many = many + rng.normal(size=many.shape) * ([jitter] * (many.shape[1] - 1) + [0.01])
    many = many.sample(frac=1, random_state=seed)
    return many.reset_index(drop=True), many.index.to_numpy()


def straddling(sides, groups):
    each = sides.groupby(np.asarray(groups)).agg(set)
    return sum({"train", "eval"} <= one for one in each)


def test_a_row_keeps_its_side_wherever_others_are_added(split):
    frame = noise(4000)
    few = frame.sample(300, random_state=0)
    before, after = split(few)[0], split(frame.sample(frac=1, random_state=1))[0]
    assert (after[few.index] == before).all()
    assert (after == "eval").mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    ("rows", "jitter"), [(200, 0), (200, 0.01), (200, 0.08), (3000, 0.01)], ids=str
)
def test_copies_and_near_copies_stay_together(split, caplog, rows, jitter):
    frame, origins = repeated(noise(rows), 4, jitter)
    assert straddling(split(frame)[0], origins) <= (0.03 * rows if jitter else 0)
    assert "copies of others" in caplog.text
    assert straddling(split(frame, split_by_group="none")[0], origins) > 0.4 * rows


def test_texts_that_differ_in_a_word_stay_together(split):
    rng = np.random.default_rng(0)
    words = [f"w{chr(97 + n % 26)}{chr(97 + n // 26)}" for n in range(600)]
    texts, labels = rng.choice(words, (150, 14)), rng.normal(size=150)
    rows = [
        (" ".join([*texts[n], rng.choice(words)]), labels[n] + rng.normal(0, 0.01))
        for n in range(150)
        for _ in range(3)
    ]
    sides, _ = split(pd.DataFrame(rows, columns=["note", "y"]))
    assert straddling(sides, np.arange(450) // 3) <= 8


@pytest.mark.parametrize("copies", [1, 3])
def test_sentences_that_repeat_are_no_identifiers(split, copies):
    frame = noise(300, 1).assign(c0=[f"call {n % 270} now to win a prize" for n in range(300)])
    frame = frame.assign(y=frame["y"].to_numpy()[np.arange(300) % 270]).loc[
        frame.index.repeat(copies)
    ]
    sides, info = split(frame.reset_index(drop=True))
    assert info.kind.texts == ("c0",) and info.sizes["eval"] == (sides == "eval").sum()


def test_rows_that_are_equal_or_close_by_chance_are_not_grouped(split, caplog):
    rng = np.random.default_rng(0)
    a, b = rng.integers(10, size=(2, 1000))
    y = rng.normal(size=(10, 10))[a, b] + rng.normal(0, 0.01, 1000)
    assert straddling(split(pd.DataFrame({"a": a, "b": b, "y": y}))[0], 10 * a + b) > 70
    for columns in (1, 2, 5):
        smooth = noise(1000, columns)
        assert split(smooth.assign(y=np.sin(smooth.iloc[:, :-1]).sum(axis=1)))[1].hold_out.rule
    assert "near-copies" not in caplog.text and "belong together" not in caplog.text


@pytest.mark.parametrize(
    ("name", "form"),
    [("customer_id", "C{:04}-X"), ("PatientID", "{}"), ("g", "k{}"), ("g", "{}"), ("user", "u{}")],
)
def test_rows_of_one_identifier_stay_together_and_it_is_no_input(split, caplog, name, form):
    frame, origins = repeated(noise(150), 6, jitter=3)
    frame[name] = [*map(form.format, origins)]
    frame["visit_id"] = [f"v{n}-{row % 2}" for row, n in enumerate(origins)]
    sides, info = split(frame.drop(columns="visit_id") if name == "g" else frame)
    assert straddling(sides, origins) == 0 and len(info.kind.input_names) == 6
    assert f"Rows with one {name!r} belong together" in caplog.text
    assert "split_by_group='none'" in caplog.text
    assert straddling(split(frame.drop(columns="visit_id"), ignore=name)[0], origins) == 0


def test_customers_with_no_identifier_are_told_by_two_of_their_numbers(split, caplog):
    rng, (frame, who) = np.random.default_rng(0), repeated(noise(300), 8, jitter=3)
    frame = frame.assign(age=rng.integers(18, 80, 300)[who], pay=rng.integers(20, 60, 300)[who])
    sides, info = split(frame)
    assert straddling(sides, who) == 0 and {"age", "pay"} <= {*info.kind.input_names}
    assert "one 'age' and 'pay' belong together" in caplog.text


def test_customers_keep_their_sides_though_each_ones_rows_are_near_copies(split):
    frame, who = repeated(noise(300, 3), 6, jitter=0.03)
    frame["customer"] = who
    before, after = split(frame[who < 200])[0], split(frame[::-1])[0]
    assert (after[before.index] == before).all()


def test_the_word_none_turns_each_decision_off_in_fit(cli, tmp_path):
    frame, who = repeated(noise(100), 6, jitter=3)
    frame.assign(customer=who, day=DAYS[:600], y=np.arange(600) + frame["y"]).to_csv(
        tmp_path / "t.csv"
    )
    flags = ("--split-by-group=none", "--split-by-time=none", "--hparams=train_steps=1")
    said = cli("fit", tmp_path / "t.csv", "--run-dir", tmp_path / "run", *flags).stderr
    assert "belong together" not in said and "drifts" not in said
    assert "customer" in glassrun.Run(tmp_path / "run").data.kind.input_names


def test_a_category_that_will_come_again_stays_an_input(split):
    rng, frame = np.random.default_rng(0), noise(2000)
    which = rng.integers(60, size=2000)
    frame["y"] += 2 * rng.normal(size=60)[which]
    frame["town"] = [f"{chr(65 + n % 26)}{chr(97 + n // 26)}ton" for n in which]
    frame["zip"], frame["age"] = 10_000 + 7 * which, rng.integers(18, 90, 2000)
    frame["y"] += frame["age"] / 10
    frame["store_id"] = which
    sides, info = split(frame)
    assert {"town", "zip", "age", "store_id"} <= {*info.kind.input_names} and straddling(
        sides, which
    ) > 55


@pytest.mark.parametrize("way", ["walk", "relation"])
def test_a_label_that_drifts_is_validated_on_the_latest_rows(split, caplog, way):
    frame = noise(1500).assign(day=DAYS)
    turning = frame["c0"] * np.linspace(-2, 2, 1500) + 0.3 * frame["y"]
    frame["y"] = frame["y"].cumsum() if way == "walk" else turning
    sides, _ = split(frame.sample(frac=1, random_state=0))
    assert sides.sort_index().tolist() == ["train"] * 1200 + ["eval"] * 300
    assert "drifts with 'day'" in caplog.text and "split_by_time='none'" in caplog.text
    assert "eval" in {*split(frame, split_by_time="none")[0][:100]}


@pytest.mark.parametrize("seed", range(3))
def test_dates_that_only_tell_an_age_or_nothing_leave_the_split_to_chance(split, seed):
    frame = noise(1500, seed=seed).assign(day=DAYS, born=DAYS[np.arange(1500) * 7 % 1500])
    frame["y"] += frame["c0"] + frame["born"].rank() / 500
    assert split(frame)[1].hold_out.rule


def test_groups_and_time_combine(split):
    frame, who = repeated(noise(100), 15, jitter=3)
    frame = frame.assign(day=DAYS, customer=who, y=frame["y"] + np.linspace(0, 6, 1500))
    for options in ({}, {"split_by_group": "customer", "split_by_time": "day"}):
        sides, info = split(frame, **options)
        assert straddling(sides, who) == 0 and min(info.sizes.values()) > 90
        assert frame["day"][sides == "train"].max() < frame["day"][sides == "eval"].min()
        assert sum(info.sizes.values()) == 1500


def test_copied_pictures_and_arrays_stay_together(tmp_path, make):
    rng = np.random.default_rng(0)
    pictures = np.kron(rng.integers(20, 235, (60, 4, 4, 3)), np.ones((1, 4, 4, 1), int))
    noisy = (np.repeat(pictures, 3, 0) + rng.integers(-4, 5, (180, 16, 16, 3))).astype("uint8")
    for n, pixels in enumerate(noisy):
        (tmp_path / f"in/{n // 3 % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"in/{n // 3 % 2}/{n}.png")
    np.savez(tmp_path / "a.npz", image=noisy, y=np.arange(180) // 3 % 2)
    for problem in (
        glassrun.ImageFolderProblem(source=tmp_path / "in"),
        glassrun.ArraysProblem(source=tmp_path / "a.npz"),
    ):
        splits = make(problem)[1]
        train, held = (
            {np.abs(pictures - row["image"]).sum((1, 2, 3)).argmin() for row in splits[name]}
            for name in ("train", "eval")
        )
        assert held and not train & held


def test_a_run_is_scored_on_remade_data_only_if_each_row_kept_its_side(tmp_path):
    def make(rows, **options):
        frame = noise(400)[-rows:]
        frame.assign(y=frame["y"] > 0).to_csv(tmp_path / "t.csv", index=False)
        return glassrun.datagen("table", tmp_path / "data", source=tmp_path / "t.csv", **options)

    trained = {float(row["c0"]) for row in make(300)["train"]}
    places = {"data_dir": tmp_path / "data", "run_dir": tmp_path / "run"}
    run = glassrun.train(model="mlp", train_steps=1, eval_every=0, **places)
    make(400)
    assert not trained & {float(row["c0"]) for row in run.records("eval")}
    for options in ({"seed": 1}, {"stratify": True}):
        make(400, **options)
        with pytest.raises(GlassrunError, match="may hold examples that were trained on"):
            run.records("eval")


def test_a_run_is_not_scored_on_the_end_of_a_text_that_was_cut_anew(tmp_path):
    def make(lines):
        (tmp_path / "a.txt").write_text("".join(f"line {n}\n" for n in range(lines)))
        glassrun.datagen("text", tmp_path / "data", source=tmp_path / "a.txt", vocabulary="bytes")

    make(400)
    places = {"data_dir": tmp_path / "data", "run_dir": tmp_path / "run"}
    hparams = {"hidden_size": 16, "filter_size": 16, "max_length": 32, "batch_size": 128}
    options = {"train_steps": 1, "eval_every": 0, "check": False, "hparams": hparams}
    run = glassrun.train(model="attention_lm", **options, **places)
    make(300)
    with pytest.raises(GlassrunError, match="may hold examples that were trained on"):
        run.records("eval")
