import gzip
import io
import json

import numpy as np
import pytest
from PIL import Image
from records.wire import entry, field, ints

from glassrun import GlassrunError
from glassrun.records import Feature, Records, RecordWriter, read_examples
from glassrun.records._feature import feature_from_json, feature_to_json


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


@pytest.mark.parametrize(
    ("feature", "values"),
    [
        (Feature("int64"), [-(2**63), 2**63 - 1, 300]),
        (Feature("bool"), [True, False]),
        (Feature("uint64"), [2**64 - 1, 0]),
        (Feature("float32"), [0.5, float("inf")]),
        (Feature("float64", (2,)), [[0.1, 1e300], [3.0, 4.0]]),
        (Feature("float16", (None,)), [[0.5], []]),
        (Feature("uint8", (2, 2)), [[[1, 0], [255, 0]], [[0, 0], [0, 0]]]),
        (Feature("int16", (None, 2), encoding="raw"), [[[1, -2]], [[3, 4], [5, 6]]]),
        (Feature("int32", (None,)), [[1, 2, 3], [], [-4]]),
        (Feature("bytes"), [b"a\0\0", b"", b"\xff" * 300]),
        (Feature("bytes", (None,)), [[b"a\0", b""], []]),
        (Feature("string"), ["é", "", "plain"]),
        (Feature("string", (2,)), [["é", "\0"], ["", "b"]]),
        (Feature("float32", (None, 2), encoding="sequence"), [[[1, 2], [3, 4]], [], [[5, 6]]]),
        (Feature("uint8", (2, 2), encoding="sequence"), [[[1, 2], [3, 4]]]),
        (Feature("string", (None,), encoding="sequence"), [["a", "b"], []]),
        (Feature("int64", (None, None)), [[[1], [], [2, 3]], [], [[4]]]),
        (Feature("uint8", (None, None)), [[[1], [2, 3]], [[4]]]),
    ],
)
def test_values_come_back_as_they_were_written(write, feature, values):
    records = Records(write([{"x": v} for v in values], features={"x": feature}), {"x": feature})
    assert [plain(example["x"]) for example in records] == values
    batch = records.batch(range(len(values)))["x"]
    assert batch.dtype == ("O" if feature.dtype in ("bytes", "string") else feature.dtype)
    assert batch.ndim == 1 + len(feature.shape)
    assert len(records.batch([])["x"]) == 0
    assert feature_from_json(json.loads(json.dumps(feature_to_json(feature)))) == feature


def test_variable_features_come_padded_with_their_lengths(write):
    records = Records(write([{"x": [1, 2, 3]}, {"x": [4]}, {}]))
    batch = records.batch([1, 2, 0])
    assert batch["x"].tolist() == [[4, 0, 0], [0, 0, 0], [1, 2, 3]]
    assert batch["x_length"].tolist() == [1, 0, 3]
    assert records.lengths("x").tolist() == [3, 1, 0]


def test_a_stored_length_is_not_overwritten(write):
    batch = Records(write([{"x": [1, 2], "x_length": 9}, {"x": [4], "x_length": 8}])).batch([0, 1])
    assert (batch["x_length"].tolist(), batch["x_length_"].tolist()) == ([9, 8], [2, 1])


def test_the_inferred_schema_holds_to_the_last_record_of_the_last_file(write, tmp_path):
    usual = {"always": 1, "pair": [1.0, 2.0], "grows": 1, "goes": b"x" * 600}
    write([usual] * 4000, "a")
    write([usual, {"always": 2, "pair": [3.0, 4.0], "grows": [1, 2], "comes": 1.5}], "b")
    records = Records(tmp_path)
    assert records.features == {
        "always": Feature("int64"),
        "pair": Feature("float32", (2,)),
        "grows": Feature("int64", (None,)),
        "goes": Feature("bytes", (None,)),
        "comes": Feature("float32", (None,)),
    }
    assert records.batch([0, -1])["comes_length"].tolist() == [0, 1]


def test_a_feature_that_changes_type_is_named_where_it_does(write, tmp_path):
    write([{"x": 1}], "a")
    write([{"x": 1}, {"x": 1.5}], "b")
    with pytest.raises(GlassrunError, match=r"b, record 1 at byte 30: feature 'x' is float32 here"):
        Records(tmp_path)[0]


def test_a_default_fills_what_is_missing_but_not_an_empty_list(write):
    path = write([{"x": [1, 2]}, {}, field(1, entry(b"x", b"")), field(1, entry(b"x", ints()))])
    records = Records(path, {"x": Feature("int64", (2,), default=7)})
    assert records.batch([1, 0, 2])["x"].tolist() == [[7, 7], [1, 2], [7, 7]]
    with pytest.raises(GlassrunError, match="record 3 .* has 0 values"):
        records[3]
    text = Feature("bytes", default=b"\xff\0")
    assert Records(path, {"y": feature_from_json(feature_to_json(text))})[0] == {"y": b"\xff\0"}


def test_a_context_and_a_feature_list_may_share_a_name(write):
    steps = field(1, ints(2)) + field(1, ints(3))
    path = write([field(1, entry(b"x", ints(1))) + field(2, entry(b"x", steps))])
    assert {k: plain(v) for k, v in Records(path)[0].items()} == {"x": 1, "x_list": [2, 3]}
    assert plain(next(read_examples(path))["x_list"]) == [[2], [3]]


@pytest.mark.parametrize(
    ("name", "feature", "message"),
    [
        ("number", Feature("float32"), "stored as int64, but was declared float32"),
        ("number", Feature("uint8"), "holds 300, which uint8 cannot hold"),
        ("number", Feature("int64", (2,)), "has 1 values, but shape"),
        ("number", Feature("int64", (None, 2)), "do not fill"),
        ("text", Feature("int64"), "stored as bytes"),
        ("text", Feature("string"), "not UTF-8"),
        ("text", Feature("uint8", (3, 3)), "has 8 values"),
        ("text", Feature("uint8", (3, 3, 3), encoding="image"), "not an image"),
        ("numbre", Feature("int64"), "is missing.*Did you mean 'number'"),
    ],
)
def test_a_mismatch_names_the_file_record_offset_and_feature(write, name, feature, message):
    records = Records(write([{}, {"number": 300, "text": b"\xff" * 8}]), {name: feature})
    place = f"data.tfrecord, record 1 at byte 18: feature '{name}'"
    with pytest.raises(GlassrunError, match=f"{place}.*{message}"):
        records.batch([1])


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"x": [1]}, r"'x' should have shape \(2,\), but has \(1,\)"),
        ({"x": [1, 2.5]}, "'x' holds 2.5"),
        ({"x": [1, 128]}, "'x' holds 128"),
        ({"x": [[1], 2]}, "rows differ"),
        ({"x": "ab"}, "should be int8"),
        ({}, "'x' is missing"),
        ({"x": [1, 2], "xx": 1}, "Unknown feature 'xx'"),
        ("text", "expected bytes or a dict"),
    ],
)
def test_a_refused_example_leaves_the_old_file(write, tmp_path, example, message):
    before = write([b"old"]).read_bytes()
    with pytest.raises(GlassrunError, match=f"record 1: .*{message}"):
        write([{"x": [1, 2]}, example], features={"x": Feature("int8", (2,))})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_writer_that_is_never_closed_still_keeps_its_records(tmp_path):
    writer = RecordWriter(tmp_path / "a")
    writer.write({"x": 1})
    del writer
    assert len(Records(tmp_path / "a")) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtype": "flaot32"},
        {"dtype": "int64", "shape": 3},
        {"dtype": "int64", "shape": (3, None)},
        {"dtype": "int64", "default": "x"},
        {"dtype": "int64", "shape": (3,), "default": [1, 2]},
        {"dtype": "uint8", "shape": (3, 3), "encoding": "image"},
    ],
)
def test_an_impossible_feature_is_refused(arguments):
    with pytest.raises(GlassrunError):
        Feature(**arguments)


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def test_images_of_any_mode_are_turned_upright_and_fitted(write):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16] = 200
    exif = Image.Exif()
    exif[274] = 6
    pictures = [
        encoded(Image.fromarray(upright).convert("RGBA"), "PNG"),
        encoded(Image.fromarray(upright).convert("P"), "PNG"),
        encoded(Image.fromarray(upright.astype(np.uint16) * 257), "PNG"),
        encoded(Image.fromarray(upright).convert("CMYK"), "JPEG"),
        encoded(Image.fromarray(np.rot90(upright)), "JPEG", exif=exif),
    ]
    path = write([{"image": picture} for picture in pictures])
    fitted = Records(path, {"image": Feature("uint8", (8, 8, 3), encoding="image")})
    batch = fitted.batch(range(5))["image"].astype(int)
    assert abs(batch[:, :3] - 200).max() < 8 and batch[:, 5:].max() < 8


def test_images_of_any_size_come_back_exactly(write):
    images = [
        np.random.default_rng(0).integers(256, size=(h, 7 - h, 3), dtype="u1") for h in (2, 4)
    ]
    features = {"x": Feature("uint8", (None, None, 3), encoding="image")}
    records = Records(write([{"x": image} for image in images], features=features), features)
    assert [example["x"].tolist() for example in records] == plain(images)
    batch = records.batch([0, 1])
    assert (batch["x"].shape, batch["x_width"].tolist()) == ((2, 4, 5, 3), [5, 3])


def test_an_image_past_the_limit_is_refused_from_its_header(write):
    path = write([{"x": b"P5 30000 30000 255 "}])
    with pytest.raises(GlassrunError, match="past the limit"):
        Records(path, {"x": Feature("uint8", (8, 8, 1), encoding="image")})[0]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white_unless_alpha_is_kept(write, mode):
    image = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)).convert(mode)
    path = write([{"x": encoded(image, "PNG")}])
    for channels, pixels in [(1, [255, 0]), (3, [255] * 3 + [0] * 3), (4, [0] * 7 + [255])]:
        records = Records(path, {"x": Feature("uint8", (1, 2, channels), encoding="image")})
        assert records[0]["x"].ravel().tolist() == pixels


def test_deep_pixels_are_scaled_or_refused_by_name(write):
    def read(value, kind="TIFF"):
        path = write([{"x": encoded(Image.fromarray(np.full((1, 1), value)), kind)}])
        return Records(path, {"x": Feature("uint8", (1, 1, 1), encoding="image")})[0]["x"].item()

    assert read(np.float32(0.6)) == read(np.uint16(153 * 257)) == 153
    assert read(np.int32(153 * 257), "PPM") == 153  # Pillow stores it in 16 bits.
    for value in (np.int32(200), np.float32(200), np.float32("nan")):
        with pytest.raises(GlassrunError, match=f"'x'.* is a TIFF image of {value.dtype}"):
            read(value)


def test_the_suffix_gz_compresses(write):
    path = write([{"x": 1}], "a.tfrecord.gz")
    assert gzip.decompress(path.read_bytes()) == write([{"x": 1}]).read_bytes()
