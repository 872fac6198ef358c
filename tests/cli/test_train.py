import json
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import toys
from boards import open_board

import glassrun
from glassrun import Run
from glassrun._util.names import find
from glassrun.summary import read_events, read_scalars

posix = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name in ("digits", "linear"):
        glassrun.datagen(find("problem", name)(), folder)
    return folder


@pytest.fixture
def train(data, tmp_path):
    return [
        "train",
        "--problem=digits",
        "--model=mlp",
        "--no-check",
        "--data-dir",
        data,
        "--run-dir",
        tmp_path / "run",
    ]


def test_eval_prints_one_flat_object_for_every_example(cli, train, tmp_path, data):
    assert cli(*train, "--train-steps=60", "--eval-steps=1").stdout == ""
    assert json.loads((tmp_path / "run/eval/00000060.json").read_text())["partial"]
    shutil.move(tmp_path / "run", tmp_path / "moved")
    evaluate = ("eval", "--run-dir", tmp_path / "moved", "--json")
    results = json.loads(cli(*evaluate).stdout)
    assert (results["step"], results["examples"]) == (
        60,
        Run(tmp_path / "moved").data.sizes["eval"],
    )
    assert results["accuracy"] > 0.7 and "partial" not in results
    assert json.loads(cli(*evaluate, "--batch-size=7").stdout) == pytest.approx(results, rel=1e-5)
    assert json.loads(cli(*evaluate, "--split=train").stdout)["examples"] > 1000


def test_a_run_finds_data_that_moved_with_it_and_passes_over_other_data(cli, tmp_path):
    def make(project, examples):
        data = ("--problem=copy", "--data-dir", tmp_path / project / "data")
        cli("datagen", *data, "--max-length=1", "--train-examples=8", f"--eval-examples={examples}")
        return data

    def examples(project):
        result = cli("eval", "--run-dir", tmp_path / project / "run", "--json")
        return json.loads(result.stdout)["examples"]

    cli(
        "train",
        *make("first", 3),
        "--model=dnc",
        "--no-check",
        "--train-steps=1",
        "--run-dir",
        tmp_path / "first/run",
    )
    make("other", 5)
    shutil.copytree(tmp_path / "first/run", tmp_path / "other/run")
    assert examples("other") == 3
    shutil.move(tmp_path / "first", tmp_path / "moved")
    assert examples("moved") == 3
    make("moved", 4)
    assert "has been remade" in cli("eval", "--run-dir", tmp_path / "moved/run").stderr


def test_the_version_is_printed(cli):
    assert cli("--version").stdout == f"{glassrun.__version__}\n"


def test_older_spellings_work(cli, data, tmp_path):
    old = [f"--data_dir={data}", "--problems=linear", "--model=linear", "--train_steps=5"]
    cli("train", *old, f"--output_dir={tmp_path / 'my_run'}", "--hparams=batch_size=8")
    assert {"mse", "mae", "r2"} < set(
        json.loads(cli("eval", "--logdir", tmp_path / "my_run", "--json").stdout)
    )


def test_the_run_directory_alone_resumes(cli, train, tmp_path):
    run_dir = tmp_path / "run"
    cli(
        *train,
        "--train-steps=4",
        "--hparams",
        "learning_rate=0.5,schedule=constant,warmup_steps=0",
        "--log-every=1",
    )
    assert "already finished" in cli("train", "--run-dir", run_dir).stderr
    resumed = cli("train", "--run-dir", run_dir, "--train-steps=6", "--hparams=learning_rate=0.25")
    assert "learning_rate: 0.5 -> 0.25" in resumed.stderr and "from step 4" in resumed.stderr
    assert list(read_scalars(run_dir)["train"]["learning_rate"].values) == [0.5] * 4 + [0.25] * 2
    rows = [event.value for event in read_events(run_dir) if event.kind == "hparams"]
    assert [row["learning_rate"] for row in rows] == [0.25]
    table = cli("compare", run_dir).stdout
    assert "eval/accuracy" in table and "recall" not in table and "gradient_norm" not in table


def test_a_flag_that_failed_the_first_attempt_is_forgotten(cli, train):
    assert "nowhere" in cli(*train, "--train-steps=2", "--probe=nowhere", status=1).stderr
    assert "starts again" in cli(*train, "--train-steps=2").stderr


def test_a_resume_with_other_settings_shows_the_difference(cli, train):
    cli(*train, "--train-steps=2", "--hparams=batch_size=8")
    refusal = cli(*train, "--hparams=batch_size=9", status=1).stderr
    assert "hparams.batch_size: 8 -> 9" in refusal and "Traceback" not in refusal


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--problem=digit"], "Did you mean 'digits'"),
        (["--model=mpl"], "'mlp'"),
        (["--hparams-set=convnet_quik"], "'convnet_quick'"),
        (["--hparams-set=convnet_quick"], "for the model 'convnet'"),
        (["--hparams=learning_rat=1"], "'learning_rate'"),
        (["--hparams=batch_size=many"], "'batch_size' cannot be 'many'"),
        (["--hparams=batch_size=0"], "greater than 0"),
        (["--hparams=learning_rate=nan"], "finite"),
        (["--hparams=optimizer=adamm"], "'adamw'"),
        (["--hparams=batch_size"], "a=1"),
        (["--save-every=soon"], "--save-every cannot be 'soon'"),
        (["--eval-split=evl"], "Did you mean 'eval'"),
        (["--data-dir=nowhere"], "glassrun datagen --problem digits --data-dir nowhere"),
        (["--monitor=acuracy"], "Did you mean 'accuracy'"),
        (["--import=missing.py"], "missing.py"),
    ],
)
def test_mistakes_fail_before_anything_is_written(cli, train, tmp_path, flags, message):
    assert message in cli(*train, *flags, status=1).stderr
    assert not (tmp_path / "run").exists()


def test_an_unknown_flag_gets_the_nearest_one(cli, train, tmp_path):
    assert "train-steps" in cli(*train, "--train-step=3", status=2).stderr
    unknown = cli("datagen", "--problem=digits", "--data-dir", tmp_path, "--forse", status=1)
    assert "'--force'" in unknown.stderr


def test_a_probe_that_matches_nothing_fails_at_the_first_step(cli, train, tmp_path):
    assert "nothing_here" in cli(*train, "--probe=nothing_here", "--log-every=1", status=1).stderr
    assert list(read_scalars(tmp_path / "run")["train"]["loss"].steps) == [1]


def test_list_names_what_is_registered(cli):
    assert {"cifar10", "convnet", "convnet_quick"} <= set(cli("list").stdout.split())
    assert "convnet" not in cli("list", "problems").stdout.split()
    assert "batch_size=" in cli("list", "convnet_quick").stdout


def test_an_average_is_a_checkpoint_like_any_other(cli, train, tmp_path):
    cli(
        *train,
        "--train-steps=6",
        "--save-every=2",
        "--keep=2",
        "--eval-every=2",
        "--monitor=max:loss",
    )
    assert "steps [4, 6]" in cli("average", "--run-dir", tmp_path / "run", "--last=3").stderr
    scores = [
        json.loads(
            cli("eval", "--run-dir", tmp_path / "run", "--checkpoint", name, "--json").stdout
        )["loss"]
        for name in ("4", "average", "latest")
    ]
    assert scores[0] > scores[1] > scores[2]


def test_the_demo_rewinds_a_script_reaches_97_percent_and_has_curves(spawn, tmp_path):
    (edited := tmp_path / "demo/script/train.py").parent.mkdir(parents=True)
    edited.write_text("# Left by an earlier demo.")
    demo = spawn("-m", "glassrun", "demo", "--run-dir", tmp_path / "demo")
    printed, notices = demo.communicate()
    assert demo.returncode == 0, notices
    assert "spiked at step 29" in notices and "[evaluation-in-train-mode]" in notices
    assert "The replay is exact." in printed and edited.read_text() == "# Left by an earlier demo."
    assert float(re.search(r"digits: ([\d.]+)%", printed)[1]) >= 97
    assert f"glassrun board {tmp_path / 'demo'}" in printed
    assert (page := tmp_path / "demo/report.html").as_uri() in printed
    assert "the check finds nothing wrong" in page.read_text(encoding="utf-8")
    steps = Run(tmp_path / "demo").steps
    with open_board(tmp_path, "rust") as board:
        accuracy = board.scalars(
            "demo/eval", "accuracy", until=lambda found: len(found) == len(steps)
        )
        loss = board.scalars(
            "demo/train", "loss", until=lambda found: found and found[-1][0] == steps[-1]
        )
        assert board.get("plugin/images/images", run="demo/eval", tag="confusion")
        assert board.hparams()["demo"]["hparams"]["problem"] == "digits"
    assert accuracy[-1][1] >= 0.97 and loss[-1][1] < loss[0][1]


def wait_for_checkpoint(run_dir, process):
    while not list(run_dir.glob("checkpoints/0*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


@posix
def test_a_watcher_exits_when_the_trainer_is_killed(spawn, train, tmp_path):
    watcher = spawn("-m", "glassrun", "eval", "--watch", "--json", "--run-dir", tmp_path / "run")
    trainer = spawn("-m", "glassrun", *train, "--train-steps=1000000", "--save-every=0.5s")
    first = watcher.stdout.readline()
    trainer.kill()
    rest, notices = watcher.communicate(timeout=120)
    assert watcher.returncode == 0 and "trainer died" in notices
    steps = [json.loads(line)["step"] for line in (first + rest).splitlines()]
    assert steps == sorted(set(steps)) and steps[-1] == Run(tmp_path / "run").steps[-1]


def listening_addresses(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    sockets = {
        fd.readlink().name
        for one in (pid, *children)
        for fd in Path(f"/proc/{one}/fd").iterdir()
        if fd.exists()
    }
    rows = [
        row.split()
        for table in Path("/proc/net").glob("tcp*")
        for row in table.read_text().splitlines()
    ]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


@posix
@pytest.mark.slow
def test_local_processes_stay_on_loopback_and_save_together_on_sigterm(cli, spawn, train, tmp_path):
    fixed = ["--hparams=schedule=constant,dropout=0,precision=float32", "--eval-every=0"]
    launcher = spawn(
        "-m", "glassrun", *train, *fixed, "--processes=2", "--train-steps=1000000", "--save-every=2"
    )
    wait_for_checkpoint(tmp_path / "run", launcher)
    assert listening_addresses(launcher.pid) == {"0100007F"}
    launcher.send_signal(signal.SIGTERM)
    notices = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 75, notices
    step = Run(tmp_path / "run").steps[-1]
    assert f"Step {step} is saved" in notices
    cli(*train, *fixed, "--run-dir", tmp_path / "alone", f"--train-steps={step}")
    torch.testing.assert_close(
        toys.weights(tmp_path / "run"), toys.weights(tmp_path / "alone"), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    "code",
    [
        "import glassrun.records, glassrun.summary",
        "import glassrun._cli.main as m; m.main(['--help'])",
        "import glassrun._cli.main as m; m.main(['train', '--help'])",
    ],
)
def test_the_light_parts_load_neither_torch_nor_tensorboard(spawn, code):
    process = spawn("-X", "importtime", "-c", code)
    imported = {line.split("|")[-1].strip() for line in process.communicate()[1].splitlines()}
    assert process.returncode == 0 and "glassrun" in imported
    assert not imported & {"torch", "tensorboard"}


def test_the_help_has_every_command_under_a_task(cli):
    headings = re.findall(r"─ (\w[\w -]*) ─", cli("--help").stdout)
    assert headings[:2] == ["Options", "Start with your own script"] and "Commands" not in headings


def test_every_export_loads():
    assert all(getattr(glassrun, name) for name in glassrun.__all__)
