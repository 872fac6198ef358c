import json

import pytest
from recording.projects import copy_scripts


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := copy_scripts(tmp_path / "project"))
    return folder


@pytest.fixture
def answer(cli):
    """The JSON of a command."""
    return lambda command, *words: json.loads(cli(command, "--json", *words).stdout)
