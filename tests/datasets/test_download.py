import hashlib
import io
import logging
import tarfile
import zipfile

import numpy as np
import pytest
from file_server import serve_files

from glassrun import GlassrunError, download, read_archive

CONTENT = np.random.default_rng(0).bytes(200_000)
SHA256 = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"
MD5 = f"md5:{hashlib.md5(CONTENT).hexdigest()}"
server = pytest.fixture(serve_files, name="server")


@pytest.mark.parametrize("checksum", [SHA256, MD5])
def test_a_file_is_fetched_once_with_progress(server, tmp_path, checksum, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("glassrun"), "handlers", [caplog.handler])
    server.files["data.bin"] = CONTENT
    with caplog.at_level(logging.INFO, "glassrun"):
        paths = [
            download(f"{server.url}data.bin", tmp_path / "new", checksum=checksum) for _ in "12"
        ]
    assert paths == [tmp_path / "new" / "data.bin"] * 2
    assert paths[0].read_bytes() == CONTENT
    assert server.requests == ["data.bin"]
    assert "0.2 of 0.2 MB" in caplog.text


def test_busy_broken_and_corrupt_transfers_are_tried_again(server, tmp_path):
    server.files["data.bin"] = CONTENT
    server.faults += ["busy", "cut", "corrupt"]
    assert download(f"{server.url}data.bin", tmp_path, checksum=SHA256).read_bytes() == CONTENT
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("fault", "message"), [("corrupt", f"expected the checksum {MD5}"), ("cut", "closed after")]
)
def test_a_download_that_keeps_failing_leaves_no_file(server, tmp_path, fault, message):
    server.files["data.bin"] = CONTENT
    server.faults += [fault] * 4
    with pytest.raises(GlassrunError, match=f"{message}.*`source`"):
        download(f"{server.url}data.bin", tmp_path, checksum=MD5)
    assert not list(tmp_path.iterdir())


def test_a_missing_file_is_not_asked_for_again(server, tmp_path):
    with pytest.raises(GlassrunError, match="404"):
        download(f"{server.url}data.bin", tmp_path, checksum=MD5)
    assert len(server.requests) == 1


def test_another_file_of_the_same_name_is_kept(server, tmp_path):
    server.files["data.bin"] = CONTENT
    (tmp_path / "data.bin").write_bytes(b"mine")
    assert download(f"{server.url}data.bin", tmp_path, checksum=MD5).read_bytes() == CONTENT
    assert [path.read_bytes() for path in tmp_path.glob("*.rejected")] == [b"mine"]


@pytest.mark.parametrize(("name", "checksum"), [("data.bin", "md5:12"), ("", MD5), ("..", MD5)])
def test_a_bad_checksum_or_address_is_refused_before_any_request(server, tmp_path, name, checksum):
    with pytest.raises(GlassrunError, match="checksum|file name"):
        download(server.url + name, tmp_path, checksum=checksum)
    assert not server.requests


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    elif path.suffix:
        with tarfile.open(path, "w:" + path.suffix[1:].replace("tar", "")) as archive:
            link = tarfile.TarInfo("link")
            link.type, link.linkname = tarfile.SYMTYPE, "../outside"
            archive.addfile(link)
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    else:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
    return path


def unpack(path, **options):
    return {name: file.read() for name, file in read_archive(path, **options)}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tar.xz", "a.zip", "folder"])
def test_archives_and_folders_read_alike(tmp_path, name):
    files = {"empty": b"", "inner/é.bin": CONTENT}
    assert unpack(pack(tmp_path / name, files)) == files


@pytest.mark.parametrize("name", ["a.tar", "a.zip"])
def test_an_archive_writes_nothing_wherever_its_names_point(tmp_path, name, monkeypatch):
    (inner := tmp_path / "inner").mkdir()
    monkeypatch.chdir(inner)
    archive = pack(inner / name, {"../escaped": b"1", (tmp_path / "absolute").as_posix(): b"2"})
    assert list(unpack(archive).values()) == [b"1", b"2"]
    assert set(tmp_path.rglob("*")) == {inner, archive}


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip"])
def test_an_archive_past_the_limit_is_refused(tmp_path, name):
    archive = pack(tmp_path / name, {"a": bytes(600), "b": bytes(600)})
    assert len(unpack(archive, max_bytes=1200)) == 2
    with pytest.raises(GlassrunError, match="limit of 1,000 bytes"):
        unpack(archive, max_bytes=1000)


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "text"])
def test_a_damaged_archive_is_named(tmp_path, name, damage):
    archive = pack(tmp_path / name, {"a": CONTENT})
    whole = archive.read_bytes()
    flipped = whole[:100_000] + bytes([whole[100_000] ^ 1]) + whole[100_001:]
    archive.write_bytes({"cut": whole[:100_000], "flipped": flipped, "text": b"<html>"}[damage])
    with pytest.raises(GlassrunError, match=f"{name} .*damaged"):
        unpack(archive)
