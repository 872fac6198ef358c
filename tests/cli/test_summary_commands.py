import csv
import io
import json
import signal
import socket
import sys
import time
import urllib.error

import pytest
from boards import Board

from glassrun.summary import SummaryWriter


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, rate in (("a", 0.5), ("b", 0.25)):
        SummaryWriter(f"runs/{name}").add_hparams({"rate": rate, "same": "[bold]"}, {})
        with SummaryWriter(f"runs/{name}/eval") as writer:
            for step, loss in enumerate((4, 1, 2)):
                writer.add_scalar("loss", loss * rate, step, walltime=100)
    return "runs"


def test_scalars_prints_csv_into_a_pipe(cli, runs):
    lines = cli("scalars", runs).stdout.splitlines()
    assert lines[:2] == ["run,tag,step,value,wall_time", "a/eval,loss,0,2.0,100.0"]
    assert len(lines) == 7


def test_a_name_that_looks_like_a_formula_stays_text(cli, tmp_path):
    tags = ["=1+1", " @SUM(A1)", "-2+3", "\tx", 'a,"b"\n=c', "d\r=e", "-1"]
    with SummaryWriter(tmp_path / "+run") as writer:
        for tag in tags:
            writer.add_scalar(tag, -1)
    _, *rows = csv.reader(io.StringIO(cli("scalars", tmp_path).stdout, newline=""))
    assert [row[1] for row in rows] == [f"'{tag}" for tag in tags[:4]] + tags[4:]
    assert {(row[0], row[3]) for row in rows} == {("'+run", "-1.0")}


def test_json_lines_stay_valid_when_a_value_is_not_finite(cli, tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("=x", float("nan"), 3, walltime=1)
    point = json.loads(cli("scalars", tmp_path, "--format", "jsonl").stdout)
    assert point == {"run": ".", "tag": "=x", "step": 3, "value": "NaN", "wall_time": 1}


def test_a_plot_keeps_a_lone_spike_and_obeys_no_escape_in_a_tag(cli, tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in range(10_000):
            writer.add_scalar("\x1b[2J[red]", {5000: 9, 7000: float("inf")}.get(step, 1))
        writer.add_scalar("lone", 1)
        writer.add_scalar("never finite", float("nan"))
    title, top, *rest = cli("scalars", tmp_path, "--format", "plot").stdout.splitlines()
    label, dots = top.split("|")
    assert (title, label.strip(), len(dots.strip())) == ("\\x1b[2J[red]", "9", 1)
    assert dots.index(dots.strip()) == pytest.approx(len(rest[8].split("|")[1]) / 2, abs=1)
    assert rest[10].strip() == ".: 1 at step 9999 (1 not finite)"


def test_scalars_follows_a_live_run(spawn, tmp_path):
    with SummaryWriter(tmp_path) as writer:
        process = spawn("-m", "glassrun", "scalars", tmp_path, "--follow", "--format", "jsonl")
        for step in range(2):
            writer.add_scalar("x", 1)
            writer.flush()
            assert json.loads(process.stdout.readline())["step"] == step


@pytest.mark.parametrize("command", ["scalars", "compare"])
def test_a_wrong_folder_or_tag_is_explained(cli, runs, tmp_path, command):
    (tmp_path / "empty").mkdir()
    assert "nowhere does not exist" in cli(command, "nowhere", status=1).stderr
    assert "empty holds no" in cli(command, "empty", status=1).stderr
    assert "loss'?" in cli(command, runs, "--tag", "eval/los", status=1).stderr


def test_compare_prints_what_differs_and_the_best_and_last(cli, runs):
    def table(*arguments):
        return [line.split()[1:] for line in cli("compare", *arguments).stdout.splitlines()]

    assert table(runs) == table("runs/a", "runs/b")
    assert table(runs) == [
        ["rate", "eval/loss", "best", "eval/loss", "last"],
        ["0.5", "0.5", "1"],
        ["0.25", "0.25", "0.5"],
    ]
    assert table(runs, "--maximize", "loss")[1] == ["0.5", "2", "1"]


def test_compare_turns_a_table_that_is_too_wide(cli, tmp_path):
    SummaryWriter(tmp_path).add_hparams({}, {f"metric_{number:02}": number for number in range(50)})
    assert cli("compare", tmp_path).stdout.splitlines()[-1].split() == ["metric_49", "last", "49"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_board_serves_the_runs_and_its_server_ends_with_it(spawn, runs, ending):
    process = spawn("-m", "glassrun", "board", runs, "--port", 0)
    board = Board(process.stdout.readline().strip())
    assert board.url.startswith("http://localhost:")
    assert board.scalars("a/eval", "loss") == [(0, 2), (1, 0.5), (2, 1)]
    process.send_signal(getattr(signal, ending))
    process.wait(60)
    with pytest.raises((urllib.error.URLError, ConnectionError)):
        for _ in range(600):
            board.get("runs")
            time.sleep(0.1)


def test_board_explains_a_missing_folder_and_a_taken_port(cli, runs):
    assert "nowhere is not a folder" in cli("board", "nowhere", status=1).stderr
    with socket.create_server(("localhost", 0)) as taken:
        message = cli("board", runs, "--port", taken.getsockname()[1], status=1).stderr
    assert "already in use" in message
