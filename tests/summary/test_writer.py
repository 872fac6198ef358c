"""What each method logs, and what it says about bad input."""

import io
import subprocess
import sys
import wave

import ml_dtypes
import numpy as np
import pytest
import torch
from PIL import Image

from glassrun import GlassrunError, GlassrunWarning
from glassrun.summary import SummaryWriter, read_events, read_scalars
from glassrun.summary._step import current_step
from glassrun.summary._values import Call


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path / "log") as opened:
        yield opened


def logged(writer, tag=None):
    writer.flush()
    return [event.value for event in read_events(writer.log_dir, tag)]


def steps(writer, tag):
    writer.flush()
    return read_scalars(writer.log_dir)["."][tag].steps.tolist()


def test_logging_and_reading_scalars_load_no_framework(tmp_path):
    code = f"""
import sys
from glassrun.summary import SummaryWriter, read_scalars
assert not {{"torch", "tensorboard", "PIL"}} & set(sys.modules)
with SummaryWriter({str(tmp_path)!r}) as writer:
    writer.add_scalar("a", 1)
    writer.add_histogram("b", [1, 2])
    writer.add_image("c", [[0.5]], dataformats="HW")
assert read_scalars({str(tmp_path)!r})
assert not {{"torch", "tensorflow", "jax"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, 0),
        (True, 1),
        (2**70, 2**70),
        (1e300, np.inf),
        ([2.5], 2.5),
        (np.int8(-3), -3),
        (np.array([[0.5]], np.float16), 0.5),
        (np.array(2.0**17, ml_dtypes.bfloat16), 2**17),  # What JAX and TensorFlow hand over.
        (torch.tensor(2.0**17, dtype=torch.bfloat16), 2**17),
        (torch.nn.Parameter(torch.tensor([2.0**-30], dtype=torch.bfloat16)), 2**-30),
        (torch.ones((), requires_grad=True) * 3, 3),
    ],
)
def test_a_scalar_may_be_of_any_numeric_type(writer, value, expected):
    writer.add_scalar("x", value)
    assert logged(writer) == [expected]


def test_double_precision_is_read_back_exactly(writer):
    writer.add_scalar("x", 0.1, new_style=True, double_precision=True)
    assert logged(writer) == [0.1]
    assert read_scalars(writer.log_dir)["."]["x"].values.tolist() == [0.1]


def test_an_omitted_step_is_the_trainers_or_counts_up_for_each_tag(writer):
    for tag in "aab":
        writer.add_scalar(tag, 1)
    writer.add_scalar("a", 1, torch.tensor(10))
    writer.add_scalar("a", 1)
    token = current_step.set(50)
    writer.add_scalar("b", 1)
    current_step.reset(token)
    assert (steps(writer, "a"), steps(writer, "b")) == ([0, 1, 10, 11], [0, 50])


def test_a_new_writer_hides_nothing_when_steps_are_omitted(tmp_path):
    with SummaryWriter(tmp_path) as first, SummaryWriter(tmp_path) as second:
        for writer, count in ((first, 4), (second, 2)):
            for _ in range(count):
                writer.add_scalar("a", 1)
                writer.add_text("said", "hello")
                writer.add_scalars("pair", {"left": 1, "right": 2})
    found = {}
    for event in read_events(tmp_path):
        found.setdefault((event.run, event.tag), []).append(event.step)
    assert list(found.values()) == [[*range(6)]] * 4


def test_bins_that_cannot_hold_the_values_are_refused_under_the_tag(writer):
    with pytest.raises(GlassrunError, match="'huge'.*bins=10"):
        writer.add_histogram("huge", np.full(5, 1e18), bins=10)


def test_omitted_steps_go_on_from_the_purge_step(tmp_path):
    with SummaryWriter(tmp_path, purge_step=7) as writer:
        writer.add_scalar("a", 1)
    assert steps(writer, "a") == [7]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_value_logged_is_the_value_at_the_call(writer, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    tensor = torch.ones(1, 2, 2, device=device)
    writer.add_scalar("scalar", tensor[0, 0, 0])
    writer.add_histogram("histogram", tensor)
    writer.add_image("image", tensor)
    writer.add_tensor("tensor", tensor)
    tensor.zero_()
    scalar, histogram, image, array = logged(writer)
    assert (scalar, histogram.edges[0], array.min()) == (1, 1, 1)
    assert np.array(Image.open(io.BytesIO(image))).min() == 255


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_gpu_tensor_is_logged_without_waiting_for_the_device(tmp_path):
    tensor = torch.ones(3, 8, 8, device="cuda", dtype=torch.bfloat16)
    with SummaryWriter(tmp_path) as writer:
        for _ in range(2):  # The first round loads kernels and pins memory, which do wait.
            writer.flush()
            torch.cuda._sleep(1_000_000_000)
            writer.add_scalar("scalar", tensor.sum())
            writer.add_histogram("histogram", tensor)
            writer.add_image("image", tensor)
            busy = not torch.cuda.current_stream().query()
    assert busy
    assert logged(writer, "scalar") == [192, 192]


def test_a_value_under_way_from_a_device_is_read_once_it_has_arrived(writer, monkeypatch):
    class Transfer:
        def __init__(self, array):
            self.array = array

        def synchronize(self):
            self.array[...] = 1

    def start_copy(call, tensor):
        call.transfers.append(Transfer(np.zeros(tensor.shape)))
        return call.transfers[-1].array

    monkeypatch.setattr(Call, "_from_torch", start_copy)
    on_host = np.array([1, 0])
    writer.add_scalar("scalar", torch.nn.Parameter(torch.ones(1)))
    writer.add_histogram("histogram", torch.ones(5))
    writer.add_pr_curve("curve", on_host, torch.ones(2), num_thresholds=2)
    on_host[:] = 0
    scalar, histogram, curve = logged(writer)
    assert (scalar, histogram.edges.tolist(), curve[0].tolist()) == (1, [1, 1], [1, 1])


def test_a_histogram_bins_the_finite_values_and_warns_once_for_each_tag(writer):
    with pytest.warns(GlassrunWarning, match="'h': 2 of 5 values are NaN or infinite"):
        writer.add_histogram("h", [np.nan, np.inf, -1e30, 1, 1e30])
    writer.add_histogram("h", [np.nan])
    writer.add_histogram("h", [])
    with pytest.warns(GlassrunWarning, match="'other'"):
        writer.add_histogram("other", [np.nan, 1, 2], bins=2)
    mixed, *others = logged(writer)
    assert (mixed.counts.sum(), mixed.edges[0], mixed.edges[-1]) == (3, -1e30, 1e30)
    assert [histogram.counts.tolist() for histogram in others] == [[0], [0], [1, 1]]


def test_pixels_out_of_range_are_clipped_with_one_warning(writer):
    with pytest.warns(GlassrunWarning, match="pixels run from -1 to 200"):
        writer.add_image("i", np.array([[-1, 200.0]]), dataformats="HW")
    writer.add_image("i", np.array([[np.nan, np.inf]]), dataformats="HW")
    for png in logged(writer):
        assert np.array(Image.open(io.BytesIO(png)))[0, :, 0].tolist() == [0, 255]


def test_a_batch_keeps_its_alpha_channel(writer):
    writer.add_images("i", np.full((9, 4, 2, 3), 7, np.uint8))
    picture = Image.open(io.BytesIO(logged(writer)[0]))
    assert (picture.mode, picture.size, picture.getpixel((0, 0))) == ("RGBA", (24, 4), (7,) * 4)


def test_a_video_is_an_animated_gif_of_the_batch(writer):
    clips = np.zeros((3, 5, 1, 4, 6), np.uint8)
    clips[1] = np.arange(5)[:, None, None, None] * 50
    writer.add_video("v", clips, fps=10)
    gif = Image.open(io.BytesIO(logged(writer)[0]))
    assert (gif.format, gif.n_frames, gif.size, gif.info["duration"]) == ("GIF", 5, (24, 4), 100)
    gif.seek(4)
    assert np.array(gif.convert("L"))[0, ::6].tolist() == [0, 200, 0, 0]


@pytest.mark.parametrize("transposed", [False, True])
def test_stereo_sound_may_have_its_channels_first_or_last(writer, transposed):
    sound = np.array([[1.0, 1, 1], [-2, 0, 0]])
    with pytest.warns(GlassrunWarning, match="clipped"):
        writer.add_audio("a", sound.T if transposed else sound, sample_rate=8000)
    with wave.open(io.BytesIO(logged(writer)[0])) as file:
        assert file.getparams()[:4] == (2, 2, 8000, 3)
        assert np.frombuffer(file.readframes(1), np.int16).tolist() == [32767, -32767]


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int64", "bool", "complex64"])
def test_a_tensor_is_read_back_as_it_was(writer, dtype):
    array = np.arange(6).reshape(2, 3).T.astype(dtype)
    writer.add_tensor("t", torch.from_numpy(array))
    np.testing.assert_array_equal(logged(writer)[0], array, strict=True)


def test_hparams_keep_their_types_and_land_beside_the_curves(writer):
    settings = {"on": True, "rate": np.float32(0.5), "n": torch.tensor(3), "sizes": [1, 2]}
    writer.add_hparams({**settings, "adam": {"beta": 0.9}, "no": None, "seed": 2**60}, {"best": 1})
    (found,) = logged(writer, "_hparams_/*")
    assert found.pop("on") is True
    assert found == {"rate": 0.5, "n": 3, "sizes": "[1, 2]", "adam.beta": 0.9, "seed": str(2**60)}
    assert steps(writer, "best") == [0]


def test_a_second_set_of_hparams_gets_a_run_of_its_own(writer):
    for rate in (1, 1, 2):
        writer.add_hparams({"rate": rate}, {"score": rate})
    writer.add_hparams({"rate": 3}, {"score": 3}, run_name="third")
    scores = {
        run: tags["score"].values.tolist() for run, tags in read_scalars(writer.log_dir).items()
    }
    assert (scores.pop("."), scores.pop("third"), *scores.values()) == ([1, 1], [3], [2])


@pytest.mark.parametrize(
    "name", ["..", "../../out", "/out", "a/../../../out", "..\\out", "x" * 999]
)
def test_no_name_leads_outside_the_log_directory(tmp_path, name):
    log_dir = tmp_path / "a" / "b" / "log"
    name = str(tmp_path) + name if name.startswith("/") else name
    with SummaryWriter(log_dir) as writer:
        writer.add_scalars(name, {name: 1})
        writer.add_embedding(np.eye(2), tag=name)
        writer.add_hparams({"a": 1}, {"b": 2}, run_name=name)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 5
    assert all(log_dir in path.parents for path in files)


def test_embeddings_add_up_across_sessions_and_labels_stay_on_their_lines(tmp_path):
    for step in (0, 1, 1):
        with SummaryWriter(tmp_path) as writer:
            images = np.full((3, 1, 2, 2), 9, np.uint8)
            writer.add_embedding(np.eye(3), ["a\tb", "\n", ""], images, step)
    assert (tmp_path / "projector_config.pbtxt").read_text().count("tensor_name") == 2
    assert (tmp_path / "00001/default/metadata.tsv").read_text() == "a\\tb\n'\\n'\n''\n"
    sprite = np.array(Image.open(tmp_path / "00001/default/sprite.png"))
    assert sprite[::2, ::2, 0].tolist() == [[9, 9], [9, 0]]


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("scalar", ("x", torch.ones(3)), r"'x'.*shape \(3,\).*add_histogram"),
        ("scalar", ("x", "0.5"), "expected real numbers, found '0.5'"),
        ("scalar", ("x", None), "found None"),
        ("scalar", ("x", torch.tensor(1j)), "complex64"),
        ("scalar", ("x", torch.ones(1, device="meta")), "meta device"),
        ("scalar", (3, 1.0), "tag must be a str"),
        ("scalar", ("x", 1.0, 2**63), "64 bits"),
        ("scalar", ("x", 1.0, float("nan")), "step must be an integer"),
        ("scalars", ("x", {"a": [1, 2]}), "one number"),
        ("histogram", ("x", [[1], [1, 2]]), "expected a number or an array"),
        ("histogram", ("x", [1], 0, "tensorflwo"), "bins='tensorflwo'"),
        ("histogram_raw", ("x", 0, 1, 2, 1, 1, [1], [1, 1]), "one right edge for each"),
        ("image", ("x", np.zeros((32, 32, 3))), "Try dataformats='HWC'"),
        ("image", ("x", np.zeros((32, 32))), "Try dataformats='HW'"),
        ("image", ("x", np.zeros((8, 3, 32, 32))), "Try dataformats='NCHW'"),
        ("images", ("x", np.zeros((8, 32, 32, 3))), "Try dataformats='NHWC'"),
        ("images", ("x", np.zeros((0, 3, 2, 2))), "empty"),
        ("image_with_boxes", ("x", np.zeros((3, 8, 8)), np.zeros((2, 3))), "xyxy"),
        ("figure", ("x", "plot.png"), "matplotlib Figure"),
        ("video", ("x", np.zeros((2, 3, 8, 8))), "videos, time, channels"),
        ("audio", ("x", np.zeros((20, 100))), "8 channels"),
        ("text", ("x", 3), "expected a str"),
        ("tensor", ("x", ["a"]), "expected numbers"),
        ("pr_curve", ("x", [0, 1], [0.5]), "a label and a weight for each"),
        ("mesh", ("x", np.zeros((5, 3))), r"vertex in \[batch, n, 3\]"),
        ("embedding", (np.eye(3), ["a"]), "3 points, but metadata has 1"),
        ("custom_scalars_marginchart", (["a"],), "value, lower, upper"),
        ("hparams", ([], {}), "two dicts"),
    ],
)
def test_a_mistake_is_raised_at_its_call_and_harms_nothing(writer, method, arguments, message):
    with pytest.raises(GlassrunError, match=message):
        getattr(writer, f"add_{method}")(*arguments)
    writer.add_scalar("x", 1)
    assert logged(writer) == [1]


def test_a_url_is_refused_rather_than_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GlassrunError, match="URL"):
        SummaryWriter("memory://logs")
    assert not list(tmp_path.iterdir())


def test_the_default_folder_is_under_runs_and_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SummaryWriter(comment="_first") as writer:
        monkeypatch.chdir("runs")
        writer.add_scalar("x", 1)
    assert writer.get_logdir().endswith("_first")
    assert list(read_scalars(tmp_path / writer.get_logdir())) == ["."]
