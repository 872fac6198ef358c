"""A real TensorBoard shows each kind of summary, under both of its loaders."""

import io
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from boards import LOADERS, open_board
from PIL import Image

from glassrun.summary import SummaryWriter


def log_everything(folder):
    random = np.random.default_rng(0)
    for run, rate in (("a", 0.1), ("b", 0.2)):
        SummaryWriter(folder / run).add_hparams({"rate": rate, "nesterov": True, run: "own"}, {})
        for group in ("train", "eval"):
            with SummaryWriter(folder / run / group) as writer:
                for step in range(20):
                    writer.add_scalar("loss", (20 - step) * rate * len(group), step)

    with SummaryWriter(folder / "kinds") as writer:
        writer.add_scalar("double", 0.25, 1, new_style=True, double_precision=True)
        writer.add_scalars("pair", {"left": 1, "right": 2}, 1)
        for step in range(5):
            writer.add_histogram("weights", random.normal(step, 1, 1000), step)
        writer.add_image("image", random.random((3, 16, 24)))
        writer.add_video("video", random.random((1, 3, 3, 16, 16)))
        writer.add_audio("sound", np.sin(np.arange(8000) / 3), sample_rate=8000)
        writer.add_text("note", "**bold** <script>alert(1)</script>")
        writer.add_pr_curve("curve", [0, 1, 0, 1], [0.1, 0.4, 0.6, 0.9], num_thresholds=3)
        writer.add_custom_scalars_multilinechart(["loss"], "first")
        writer.add_custom_scalars_marginchart(["loss", "loss", "loss"], "second")
        writer.add_mesh("mesh", np.eye(3)[None], np.eye(3)[None] * 255, [[[0, 1, 2]]])
        writer.add_embedding(random.random((9, 4)), list("abcdefghi"), random.random((9, 3, 4, 4)))
        writer.add_graph(torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(1, 2))

    # Three sessions within a second. The first two run past their checkpoints and end mid-record.
    for session, (first, end) in enumerate([(0, 6), (3, 9), (7, 10)]):
        with SummaryWriter(folder / "resumed", purge_step=first) as writer:
            for step in range(first, end):
                writer.add_scalar("x", session, step)
                writer.add_scalars("sub", {"run": session}, step)
        if session < 2:
            newest = max((folder / "resumed").glob("*tfevents*"))
            os.truncate(newest, newest.stat().st_size - 5)


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    log_everything(folder)
    return folder


@pytest.fixture(scope="module", params=LOADERS)
def board(request, logdir):
    with open_board(logdir, request.param) as opened:
        described = opened.get("environment")["debug"]["data_provider"]
        assert described.startswith("Grpc") == (request.param == "rust")
        yield opened


def ask(board, route, tag, **options):
    return board.get(f"plugin/{route}", run="kinds", tag=tag, **options)


def test_scalars_show_in_every_style(board):
    assert board.scalars("kinds", "double") == [(1, 0.25)]
    assert board.scalars("kinds/pair_right", "pair") == [(1, 2)]


@pytest.mark.parametrize(("run", "tag"), [("resumed", "x"), ("resumed/sub_run", "sub")])
def test_a_resumed_run_shows_one_point_for_each_step(board, run, tag):
    points = board.scalars(run, tag, until=lambda points: (9, 2) in points)
    assert points == list(enumerate([0, 0, 0, 1, 1, 1, 1, 2, 2, 2]))


def test_histograms_have_ordered_buckets_that_hold_every_value(board):
    for _, _, buckets in ask(board, "histograms/histograms", "weights"):
        assert all(left <= right for left, right, _ in buckets)
        assert sum(count for *_, count in buckets) == 1000
    _, _, quantiles = ask(board, "distributions/distributions", "weights")[0]
    assert dict(quantiles)[5000] == pytest.approx(0, abs=0.2)


def test_images_video_and_sound_are_served(board):
    def file(plugin, route, tag):
        return board.get(
            f"plugin/{plugin}/{route}?{ask(board, f'{plugin}/{plugin}', tag)[0]['query']}"
        )

    assert Image.open(io.BytesIO(file("images", "individualImage", "image"))).size == (24, 16)
    assert Image.open(io.BytesIO(file("images", "individualImage", "video"))).n_frames == 3
    assert len(file("audio", "individualAudio", "sound")) == 44 + 2 * 8000


def test_text_is_rendered_and_runs_no_script(board):
    html = ask(board, "text/text", "note/text_summary")[0]["text"]
    assert "<strong>bold</strong>" in html
    assert "<script>" not in html


def test_curves_layouts_meshes_embeddings_and_graphs_are_served(board):
    assert ask(board, "pr_curves/pr_curves", "curve")["kinds"][0]["recall"] == [1, 0.5]
    layout = board.get("plugin/custom_scalars/layout")
    assert [category["title"] for category in layout["category"]] == ["first", "second"]
    assert {part["content_type"] for part in ask(board, "mesh/meshes", "mesh")} == {1, 2, 3}
    (embedding,) = board.get("plugin/projector/info", run="kinds")["embeddings"]
    assert (embedding["tensorShape"], embedding["sprite"]["singleImageDim"]) == ([9, 4], [4, 4])
    assert b"aten::linear" in board.get("plugin/graphs/graph", run="kinds")


def test_each_run_is_one_row_of_hparams_with_its_train_and_eval_metrics(board):
    rows = board.hparams(
        until=lambda rows: [len(row["metrics"]) for row in rows.values()] == [2, 2]
    )
    assert rows["a"]["hparams"] == {"rate": 0.1, "nesterov": True, "a": "own"}
    assert rows["b"]["hparams"]["b"] == "own"
    assert rows["b"]["metrics"] == pytest.approx({("train", "loss"): 1, ("eval", "loss"): 0.8})


def test_a_browser_draws_the_curves(tmp_path):
    chromium = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    with SummaryWriter(tmp_path / "logs") as writer:
        for step in range(50):
            writer.add_scalar("rising", step, step)
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync "
        "disable-component-update window-size=1200,700 virtual-time-budget=20000"
    )
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    with open_board(tmp_path / "logs", "rust") as board:
        board.scalars(".", "rising")
        places = [
            f"--user-data-dir={tmp_path / 'profile'}",
            f"--screenshot={tmp_path / 'page.png'}",
        ]
        command = [chromium, *(f"--{flag}" for flag in flags.split()), *places]
        subprocess.run(
            [*command, f"{board.url}#scalars"], check=True, capture_output=True, timeout=180
        )
    # Right of the sidebar and below the toolbar, only the curve is orange, and it rises.
    page = np.array(Image.open(tmp_path / "page.png").convert("RGB"), int)[150:, 380:]
    rows, columns = np.nonzero(np.abs(page - (255, 112, 67)).max(axis=2) < 40)
    assert np.ptp(columns) > 150
    assert np.corrcoef(rows, columns)[0, 1] < -0.95
