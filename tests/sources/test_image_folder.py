import numpy as np
import pytest
from PIL import Image

from glassrun import Classification, GlassrunError, GlassrunWarning, Unlabelled
from glassrun._data.images.folder import ImageFolder, ImageFolderProblem
from glassrun.records import read_examples

KINDS = [("L", "png", (9, 9)), ("RGBA", "PNG", (20, 12)), ("CMYK", "JPG", (12, 30))]


def fill(folder, classes=("dark", "light")):
    for name, shade in zip(classes, (40, 200), strict=True):
        (folder / name).mkdir(parents=True)
        for number, (mode, suffix, size) in enumerate(KINDS):
            Image.new("L", size, shade).convert(mode).save(folder / name / f"{number}.{suffix}")
    return folder


def test_mixed_images_are_read_at_one_size(make, tmp_path):
    source = fill(tmp_path / "in")
    (source / ".ipynb_checkpoints").mkdir()
    for stray in (".DS_Store", "dark/._0.png", "dark/Thumbs.db", "light/notes.txt"):
        (source / stray).write_text("stray")
    info, splits = make(ImageFolderProblem(source=source))
    assert info.kind == Classification("image", "label", ("dark", "light"))
    assert (info.input_shape, sum(info.sizes.values())) == ((12, 12, 3), 6)
    for example in [*splits["train"], *splits["eval"]]:
        assert example["image"].mean() == pytest.approx([40, 200][example["label"]], abs=2)
    (batch,) = ImageFolder(source).batches({"image": info.features["image"]})
    assert batch["image"].shape == (6, 12, 12, 3)


@pytest.mark.parametrize(("side", "kept"), [(40, False), (300, True)])
def test_photos_have_the_pixels_that_predict_sees_however_they_are_stored(
    make, tmp_path, side, kept
):
    (source := tmp_path / "in").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(5, 99, 130, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(source / f"{number}.png")
    info, splits = make(ImageFolderProblem(source=source, eval_source=source, image_size=side))
    (expected,) = ImageFolder(source).batches(info.features)
    assert np.array_equal(splits["eval"].batch(range(5))["image"], expected["image"])
    stored = [example["image"][0] for example in read_examples(splits["eval"].paths)]
    assert (stored[0] == (source / "0.png").read_bytes()) == kept


def test_folders_give_the_splits_but_a_class_may_be_called_train(make, tmp_path):
    fill(tmp_path / "a/train"), fill(tmp_path / "a/val")
    assert make(ImageFolderProblem(source=tmp_path / "a"))[0].sizes == {"train": 6, "eval": 6}
    vehicles = ImageFolderProblem(source=fill(tmp_path / "b", ("car", "train")))
    assert make(vehicles)[0].kind.classes == ("car", "train")
    assert make(ImageFolderProblem(source=tmp_path / "b/car"))[0].kind == Unlabelled("image")


def test_a_cut_image_is_named_and_skipping_it_is_opt_in(make, tmp_path):
    cut = fill(tmp_path / "in") / "light/2.JPG"
    cut.write_bytes(cut.read_bytes()[:-20])
    with pytest.raises(GlassrunError, match="2.JPG is .*skip_bad=True"):
        make(ImageFolderProblem(source=tmp_path / "in"))
    with pytest.warns(GlassrunWarning, match=r"bad images \(1\)"):
        info, _ = make(ImageFolderProblem(source=tmp_path / "in", skip_bad=True, image_size=4))
    assert (sum(info.sizes.values()), info.input_shape) == (5, (4, 4, 3))


def test_a_test_folder_without_classes_is_left_out(make, tmp_path):
    fill(tmp_path / "in/train"), fill(tmp_path / "in", ("test", "val"))
    problem = ImageFolderProblem(source=tmp_path / "in", stratify=True)
    assert make(problem)[0].sizes == {"train": 5, "eval": 1}


def test_white_shapes_on_a_transparent_ground_are_noticed(make, tmp_path):
    (tmp_path / "in").mkdir()
    for alpha in (0, 255):
        Image.new("LA", (4, 4), (255, alpha)).save(tmp_path / f"in/{alpha}.png")
    with pytest.warns(GlassrunWarning, match="all white"):
        make(ImageFolderProblem(source=tmp_path / "in"))


@pytest.mark.parametrize("name", ["a.tga", "a.pcx", "a.ico", "a.jp2", "a.avif", "download"])
def test_a_picture_in_any_format_that_pillow_reads_is_an_example(make, tmp_path, name):
    if name == "a.avif" and ".avif" not in Image.registered_extensions():
        pytest.skip("this Pillow has no AVIF")
    source = fill(tmp_path / "in")
    Image.new("RGB", (16, 16), (200,) * 3).save(
        source / "light" / name, None if "." in name else "PNG"
    )
    _, splits = make(ImageFolderProblem(source=source))
    shades = [one["image"].mean() for split in splits.values() for one in split if one["label"]]
    assert shades == pytest.approx([200] * 4, abs=3)


def test_no_picture_or_class_is_left_out_in_silence(make, tmp_path):
    source = fill(tmp_path / "in")
    (source / "phone").mkdir()
    (source / "phone/a.heic").write_bytes(b"unread")
    Image.new("L", (9, 9)).save(source / "loose.png")
    with pytest.warns(GlassrunWarning) as caught:
        make(ImageFolderProblem(source=source))
    unread, loose, empty = (str(one.message) for one in caught)
    assert "a.heic" in unread and "loose.png" in loose and "no class: 'phone'" in empty


def test_a_sensors_few_bits_in_16_are_noticed(make, tmp_path):
    (tmp_path / "in").mkdir()
    for count in (900, 4095):
        Image.new("I;16", (4, 4), count).save(tmp_path / f"in/{count}.tif")
    with pytest.warns(GlassrunWarning, match="nearly black"):
        make(ImageFolderProblem(source=tmp_path / "in"))


def test_every_class_can_be_held_out_alike(make, tmp_path):
    source = fill(tmp_path / "in")
    for seed in range(4):
        problem = ImageFolderProblem(source=source, stratify=True, eval_fraction=0.34, seed=seed)
        assert [one["label"] for one in make(problem)[1]["eval"]] == [0, 1]


@pytest.mark.parametrize(("options", "side"), [({}, 224), ({"max_image_size": 64}, 64)])
def test_photos_are_fitted_to_at_most_224_pixels(make, tmp_path, options, side):
    (tmp_path / "in").mkdir()
    for name in "ab":
        Image.new("RGB", (300, 240), "teal").save(tmp_path / f"in/{name}.png")
    info, _ = make(ImageFolderProblem(source=tmp_path / "in", **options))
    assert info.input_shape == (side, side, 3)
