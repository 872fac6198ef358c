import gzip
import hashlib
import pickle
import shutil
import struct

import numpy as np
import pytest
from file_server import serve_files

from glassrun import GlassrunError, datagen
from glassrun._recipes.images import formats
from glassrun._recipes.images.problems import Cifar10, Digits, FashionMnist, Mnist

server = pytest.fixture(serve_files, name="server")
RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(256, size=(18, 32, 32, 3), dtype=np.uint8)
GREY = RANDOM.integers(256, size=(18, 28, 28, 1), dtype=np.uint8)
LABELS = RANDOM.integers(10, size=18, dtype=np.uint8)


def python2_batch(rows, labels):
    """As the published files are written: 8-bit strings, memo numbers, and a NumPy array."""
    shape = b"K" + bytes([len(rows)]) + b"M\x00\x0c\x86"
    return b"".join([
        b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03cnumpy\nndarray\n",
        b"K\x00\x85U\x01b\x87R(K\x01" + shape + b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R\x89T",
        struct.pack("<I", rows.size) + rows.tobytes() + b"tbU\x06labelsq\x07]q\x08(",
        *(b"K" + bytes([label]) for label in labels),
        b"eU\x0bbatch_labelU\x07batch 1U\tfilenames](U\x05a.pngeu.",
    ])  # fmt: skip


def write_cifar(folder, layout):
    folder.mkdir(parents=True)
    for number, name in enumerate([*Cifar10.train_files, *Cifar10.test_files]):
        part = slice(3 * number, 3 * number + 3)
        rows, labels = COLOUR[part].transpose(0, 3, 1, 2).reshape(3, -1), LABELS[part]
        if layout == "binary":
            (folder / f"{name}.bin").write_bytes(np.column_stack([labels, rows]).tobytes())
        elif layout == "python2":
            (folder / name).write_bytes(python2_batch(rows, labels))
        else:
            (folder / name).write_bytes(pickle.dumps({b"labels": labels.tolist(), b"data": rows}))
    return folder


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def mnist_files():
    arrays = [GREY[:15, ..., 0], LABELS[:15], GREY[15:, ..., 0], LABELS[15:]]
    return {name: gzip.compress(idx(one)) for name, one in zip(Mnist.md5s, arrays, strict=True)}


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def assert_holds(data, images, train=slice(15), held_out=slice(15, 18)):
    for split, part in (("train", train), ("eval", held_out)):
        batch = data[split].batch(range(len(data[split])))
        np.testing.assert_array_equal(batch["image"], images[part])
        np.testing.assert_array_equal(batch["label"], LABELS[part])


def test_digits_are_split_without_overlap_and_use_the_whole_range(tmp_path):
    data = datagen(Digits(), tmp_path)
    train, held_out = (one.batch(range(len(one)))["image"] for one in data.values())
    assert (train.shape, len(held_out), train.max()) == ((1437, 8, 8, 1), 360, 255)
    assert not {image.tobytes() for image in train} & {image.tobytes() for image in held_out}


@pytest.mark.parametrize("layout", ["binary", "python2", "python3"])
@pytest.mark.parametrize("packing", [None, "gztar", "zip"])
def test_cifar_reads_alike_from_every_layout(tmp_path, layout, packing):
    source = write_cifar(tmp_path / "raw" / "batches", layout).parent
    if packing:
        source = shutil.make_archive(tmp_path / "cifar", packing, source)
    assert_holds(datagen(Cifar10(source=source), tmp_path / "data"), COLOUR)


def test_holdout_scores_training_images_and_never_opens_the_test_set(tmp_path):
    source = write_cifar(tmp_path / "raw", "binary")
    (source / "test_batch.bin").unlink()
    data = datagen(Cifar10(source=source, holdout=4), tmp_path / "data")
    assert_holds(data, COLOUR, slice(11), slice(11, 15))
    for holdout, message in ((15, "none of the 15"), (-1, "cannot be -1"), (0, "lacks test_batch")):
        with pytest.raises(GlassrunError, match=message):
            datagen(Cifar10(source=source, holdout=holdout), tmp_path / "data")


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    source = write_cifar(tmp_path / "raw", "python2")
    (source / "data_batch_2").write_bytes(pickle.dumps({"data": Trap(), "labels": [1]}))
    with pytest.raises(GlassrunError, match="data_batch_2 is not a CIFAR-10 batch"):
        datagen(Cifar10(source=source), tmp_path / "data")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["binary", "python2"])
def test_a_cut_cifar_file_is_named(tmp_path, layout):
    [file] = write_cifar(tmp_path / "raw", layout).glob("data_batch_3*")
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(GlassrunError, match=f"{file.name} is damaged"):
        datagen(Cifar10(source=file.parent), tmp_path / "data")


@pytest.mark.parametrize("unpacked", [False, True])
def test_mnist_reads_packed_or_unpacked(tmp_path, unpacked):
    files = mnist_files()
    if unpacked:
        files = {k[:-3].replace("-idx", ".idx"): gzip.decompress(v) for k, v in files.items()}
    assert_holds(datagen(Mnist(source=write_files(tmp_path / "raw", files)), tmp_path), GREY)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "not an IDX file"),
        (idx(GREY[:15, :20, :, 0]), r"\[20, 28\], and \[28, 28\]"),
        (idx(GREY[:15, ..., 0])[:-1], "header promises"),
        (idx(GREY[:14, ..., 0]), "14 images, but .* 15 labels"),
        (gzip.compress(idx(GREY[:15, ..., 0]))[:-20], "damaged"),
        (gzip.compress(bytes(30_000)), "limit of 20,000"),
    ],
    ids=["text", "shape", "cut", "count", "cut gzip", "huge"],
)
def test_a_wrong_idx_file_is_named(tmp_path, content, message, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 20_000)
    source = write_files(tmp_path / "raw", mnist_files() | {"train-images-idx3-ubyte.gz": content})
    with pytest.raises(GlassrunError, match=f"train-images.*{message}"):
        datagen(Mnist(source=source), tmp_path / "data")


def test_two_data_sets_under_one_source_are_not_mixed(tmp_path):
    write_files(tmp_path / "raw" / "a", mnist_files())
    write_files(tmp_path / "raw" / "b", {"train-labels-idx1-ubyte.gz": idx(LABELS[1:16])})
    with pytest.raises(GlassrunError, match="two data sets"):
        datagen(Mnist(source=tmp_path / "raw"), tmp_path / "data")


@pytest.mark.parametrize("problem", [Mnist, FashionMnist, Cifar10])
def test_without_a_source_the_files_are_downloaded(cli, server, tmp_path, monkeypatch, problem):
    server.files = mnist_files()
    if problem is Cifar10:
        shutil.make_archive(tmp_path / "cifar", "gztar", write_cifar(tmp_path / "raw", "binary"))
        server.files = {"cifar.tar.gz": (tmp_path / "cifar.tar.gz").read_bytes()}
    server.faults.append("cut")
    md5s = {name: hashlib.md5(content).hexdigest() for name, content in server.files.items()}
    monkeypatch.setattr(problem, "address", server.url)
    monkeypatch.setattr(problem, "md5s", md5s)
    cli("datagen", "--problem", problem.name, "--data-dir", tmp_path, "--tmp-dir", tmp_path / "tmp")
    data = datagen(problem(tmp_dir=tmp_path / "tmp"), tmp_path)
    assert_holds(data, COLOUR if problem is Cifar10 else GREY)
    assert len(server.requests) == len(server.files) + 1
