import json

import numpy as np
import pytest

from glassrun.records import Records, RecordWriter


@pytest.fixture
def path(tmp_path):
    with RecordWriter(tmp_path / "a.tfrecord") as writer:
        for n in range(7):
            writer.write({"ids": np.arange(n + 5), "x": n / 10, "raw": b"\xff\0", "\x1b": "é"})
    return tmp_path / "a.tfrecord"


def test_info_gives_count_types_lengths_and_ranges_with_or_without_an_index(cli, path):
    lines = cli("records", "info", path).stdout.splitlines()
    assert lines[0].startswith("7 records in 1 file")
    assert " ".join(lines[3].split()) == "ids int64 (None,) 7 5 to 11 0 to 10"
    scanned = json.loads(cli("records", "info", path, "--json").stdout)
    assert scanned["features"]["raw"]["bytes"] == [2, 2]
    Records(path)
    assert json.loads(cli("records", "info", path, "--json").stdout) == scanned


def test_show_shortens_for_reading_and_keeps_control_characters_off_the_terminal(cli, path):
    out = cli("records", "show", path, "--start", 6).stdout
    assert out.startswith("record 6\n") and "7, ... (11 in all)]" in out and "\x1b" not in out


def test_show_prints_whole_values_as_json_lines(cli, path):
    rows = [*map(json.loads, cli("records", "show", path, "--json").stdout.splitlines())]
    assert len(rows) == 7
    assert rows[6] == {"ids": [*range(11)], "x": [0.6], "raw": [{"base64": "/wA="}], "\x1b": ["é"]}


def test_verify_finds_damage_and_goes_on_to_the_other_files(cli, path):
    assert "ok, 7 sound" in cli("records", "verify", path).stdout
    path.with_name("0.tfrecord").write_bytes(path.read_bytes()[:-1])
    result = cli("records", "verify", path.parent, status=1)
    assert "0.tfrecord, record 6 at byte" in result.stderr
    assert "damaged, 6 sound" in result.stdout and "ok, 7 sound" in result.stdout


def test_info_loads_nothing_heavy(path, spawn):
    _, imports = spawn("-X", "importtime", "-m", "glassrun", "records", "info", path).communicate()
    assert "numpy" in imports
    assert not {"torch", "pandas", "fsspec", "PIL"} & set(imports.split())
