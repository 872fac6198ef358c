import os
from pathlib import Path


def test_the_ranking_of_suspects_never_replaces_the_script(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    script = tmp_path / "train.py"
    script.write_text(text := f"import toys\ntoys.trainer({str(tmp_path / 'run')!r}).run()\n")
    assert "replace the input" in cli("suspects", "--output", script, script, status=1).stderr
    assert script.read_text() == text
