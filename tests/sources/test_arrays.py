import numpy as np
import pytest

from glassrun import Classification, GlassrunError, GlassrunWarning, Regression, Unlabelled
from glassrun._data.arrays import arrays
from glassrun._data.arrays.arrays import ArraysProblem

X, Y = np.arange(60.0).reshape(20, 3), np.arange(20) % 3


@pytest.fixture
def npz(tmp_path, make, monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 100)

    def npz(contents, **options):
        np.savez_compressed(tmp_path / "a.npz", **contents)
        return make(ArraysProblem(source=tmp_path / "a.npz", **options))

    return npz


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4")])
@pytest.mark.parametrize("y", [Y, Y[:, None], np.eye(3)[Y], Y.astype("S1")])
def test_rows_keep_their_labels_however_they_are_laid_out(npz, x, y):
    info, splits = npz({"x": x, "y": y})
    assert info.kind == Classification("x", "y", ("0", "1", "2"))
    rows = sorted((row["x"].tolist(), row["y"]) for split in splits.values() for row in split)
    assert rows == list(zip(X.tolist(), Y, strict=True))


@pytest.mark.parametrize("label", [None, "y", "y_train"])
def test_names_give_the_splits(npz, label):
    contents = {"x_train": X[:12], "y_train": Y[:12], "x_test": X[12:], "y_test": Y[12:]}
    info, splits = npz(contents, label=label)
    assert info.sizes == {"train": 9, "eval": 3, "test": 8}
    assert info.mean == pytest.approx(np.mean([row["x"] for row in splits["train"]], axis=0))


def test_the_kind_follows_the_arrays(npz):
    assert npz({"x": X, "y": X[:, :2] / 7})[0].kind == Regression("x", "y")
    info, _ = npz({"pictures": np.zeros((20, 3, 8, 8), np.uint8)})
    assert (info.kind, info.input_shape) == (Unlabelled("pictures", channels_first=True), (8, 8, 3))


def test_unusable_arrays_are_named(npz, make, tmp_path):
    with pytest.raises(GlassrunError, match="one row for each example"):
        npz({"x": X, "y": Y[1:]})
    with pytest.raises(GlassrunError, match="'x' has dtype object"):
        npz({"x": X.astype(object), "y": Y})
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-30])
    with pytest.raises(GlassrunError, match="no sound .npz"):
        make(ArraysProblem(source=tmp_path / "a.npz"))


@pytest.mark.parametrize("withheld", [{}, {"y_test": np.full(20, -1)}])
def test_a_split_whose_labels_are_withheld_is_left_out(npz, withheld):
    info, _ = npz({"x_train": X, "y_train": Y, "x_test": X, **withheld})
    assert (info.kind.classes, info.sizes) == (("0", "1", "2"), {"train": 16, "eval": 4})


def test_a_class_that_training_lacks_is_named(npz):
    with pytest.warns(GlassrunWarning, match="no training example: '-1'"):
        npz({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y - 1})


def test_numbers_that_float32_cannot_hold_are_named(npz):
    with pytest.raises(GlassrunError, match="row 13 of 'x': -inf"):
        npz({"x": np.where(X == 40, -np.inf, X), "y": Y})
    with pytest.raises(GlassrunError, match="NaN, which is no class"):
        npz({"x": X, "y": np.where(Y, Y, np.nan)}, task="classification")
    with pytest.warns(GlassrunWarning, match="'x', column 1, spans only"):
        npz({"x": X.astype(int) + np.array([0, 1_700_000_000, 0]), "y": Y})
    with pytest.raises(GlassrunError, match="'y' spans only"):
        npz({"x": X, "y": 1.7e9 + np.arange(len(X)) * 1.5})


def test_rows_of_zeros_and_ones_can_be_several_classes(make, tmp_path):
    np.savez(
        tmp_path / "a.npz", x=np.arange(20.0), y=np.arange(60).reshape(20, 3) % 2, z=np.ones(20)
    )
    info, _ = make(ArraysProblem(source=tmp_path / "a.npz", task="classification"))
    assert (type(info.kind).__name__, info.kind.classes) == ("MultiLabel", ("0", "1", "2"))
    with pytest.raises(GlassrunError, match="names 2 arrays"):
        make(ArraysProblem(source=tmp_path / "a.npz", label="y,z"))


def test_a_split_may_store_its_labels_in_a_narrower_type(npz):
    contents = {"x_train": X, "y_train": Y * 150, "x_test": X[:2], "y_test": np.uint8([150, 0])}
    assert [row["y"] for row in npz(contents)[1]["test"]] == [1, 0]
