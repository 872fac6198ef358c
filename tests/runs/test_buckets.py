import functools
import itertools
import json
import multiprocessing
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
import toys
from buckets import s3_service
from ranks import forks, on_processes

import glassrun
from glassrun import GlassrunError, Run, every
from glassrun._runs import mirror
from glassrun._runs.checkpoints import Checkpoints, write_checkpoint
from glassrun._util import buckets, locks
from glassrun.summary import read_scalars


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    with s3_service(tmp_path_factory.mktemp("s3")) as share:
        yield share


@pytest.fixture(autouse=True)
def _quick_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("GLASSRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(mirror, "_PAUSES_BETWEEN_ATTEMPTS", (0.01,) * 3)
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.2)
    monkeypatch.chdir(tmp_path)
    yield
    assert not [*tmp_path.glob("s3*"), *tmp_path.glob("file*")]


@pytest.fixture
def url(request, tmp_path):
    """A folder behind fsspec, which is far quicker, unless the test is marked `on_s3`."""
    if not hasattr(request, "param"):
        return f"file:///{tmp_path.as_posix().lstrip('/')}/bucket"
    request.getfixturevalue("failing").write_text("0")
    return f"s3://runs/{tmp_path.name}"


on_s3 = pytest.mark.parametrize("url", ["s3"], indirect=True)


def new_machine():
    shutil.rmtree(os.environ["GLASSRUN_CACHE"], ignore_errors=True)


def listed(url):
    return set(buckets.Bucket(url).versions())


def trainer(run_dir, **options):
    return toys.trainer(run_dir, toys.noisy_net, **{"save_every": 2, "keep": 1, **options})


def assert_as_if_local(url, steps=10):
    new_machine()
    trainer("local", steps=steps).run()
    toys.assert_identical(toys.weights(url), toys.weights("local"))


@on_s3
def test_a_new_machine_resumes_from_the_bucket_alone(url):
    trainer(url, steps=5).run()
    new_machine()
    assert trainer(url).run().steps == [10]
    assert {name.split("/")[1] for name in listed(url) if "checkpoints" in name} == {"00000010"}
    assert_as_if_local(url)
    assert read_scalars(Run(url).path)["train"]["loss"].steps.tolist() == [5, 10]
    new_machine()
    Run(url).load(toys.noisy_net)
    assert [file.name for file in Run(url).path.rglob("*.safetensors")] == ["model.safetensors"]


def test_a_run_in_a_bucket_is_rewound_on_a_new_machine(url):
    losses = [
        step.metrics["loss"] for steps in (5, 10) for step in trainer(url, steps=steps).iterate()
    ]
    new_machine()
    assert glassrun.debug.rewind(trainer(url), 4).loss == losses[3]


@on_s3
def test_the_commands_take_urls(cli, url):
    cli("datagen", "--problem=linear", "--data-dir", f"{url}/data")
    new_machine()
    train = ("train", "--run-dir", f"{url}/run", "--save-every=2")
    cli(
        *train, "--problem=linear", "--model=linear", "--data-dir", f"{url}/data", "--train-steps=4"
    )
    new_machine()
    cli(*train, "--train-steps=6")
    cli("average", *train[1:3])
    new_machine()
    results = json.loads(cli("eval", *train[1:3], "--checkpoint=average", "--json").stdout)
    assert results["step"] == 6 and results["examples"] > 0
    assert "up to date" in cli("datagen", "--problem=linear", "--data-dir", f"{url}/data").stderr
    for refused in (
        ("export", *train[1:3], "--output", f"{url}/model.safetensors"),
        ("tune", "--sweep-dir", url, "--problem=linear", "--model=linear", "--range=seed=1,2"),
        ("datagen", "--problem=table", "--data-dir=data", "--source", f"{url}/table.csv"),
        ("board", url),
        ("compare", url),
    ):
        assert f"{url}" in (message := cli(*refused, status=1).stderr) and "is a URL" in message


def test_checkpoints_are_sent_from_a_cache_that_has_no_hard_links(url, monkeypatch):
    def refuse(*_):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    trainer(url).run()
    assert "checkpoints/00000010/model.safetensors" in listed(url)


def die_at_request(url, fatal):
    count = iter(range(1000))
    for name in ("write", "upload", "remove"):

        def guarded(*arguments, original=getattr(buckets.Bucket, name)):  # noqa: B008
            if not arguments[1].startswith(".") and next(count) == fatal:
                os.kill(os.getpid(), 9)
            return original(*arguments)

        setattr(buckets.Bucket, name, guarded)
    trainer(url, steps=4, hooks={"nudge": every(100, nudge)}).run()


def nudge(step):
    step.model[0].bias.data += 1


@forks
def test_a_kill_between_any_two_requests_leaves_a_whole_checkpoint(url):
    """The attempt replaces the checkpoint of step 4, and ends by deleting that of step 2."""
    expected = toys.weights(trainer("local", steps=4, hooks={"n": every(100, nudge)}).run().path)
    steps = trainer(f"{url}/start", keep=2).iterate()
    while next(steps).number < 4:
        pass
    steps.close()
    for fatal in range(100):
        shutil.copytree("bucket/start", f"bucket/{fatal}")
        run = f"{url}/{fatal}"
        child = multiprocessing.get_context("fork").Process(
            target=die_at_request, args=(run, fatal)
        )
        child.start()
        child.join()
        new_machine()
        trainer(run, steps=4, hooks={"nudge": every(100, nudge)}).run()
        toys.assert_identical(toys.weights(run), expected)
        if child.exitcode == 0:
            break
    assert 8 < fatal < 99


class Sender:
    """A trainer's side of a mirror, with no thread, so that a test chooses when it sends."""

    def __init__(self, url):
        self.url, self.mirror = url, mirror.Mirror(url, training=True)
        self.checkpoints = Checkpoints(self.mirror.path / "checkpoints")
        assert self.mirror.lease.acquire()

    def save(self, step):
        older = [*map(self.checkpoints.path, self.checkpoints.steps())]
        write_checkpoint(self.checkpoints.path(step), {}, {"model.safetensors": iter([b"1"])})
        self.checkpoints.remove(older)

    def send(self):
        """Returns the steps that the bucket then holds."""
        self.mirror.push(as_trainer=True)
        return [int(name.split("/")[1]) for name in listed(self.url) if name.endswith("state.json")]


@pytest.fixture
def sender(url):
    sender = Sender(url)
    sender.save(1)
    assert sender.send() == [1]
    yield sender
    sender.mirror.release()


@pytest.mark.parametrize("one_is_unsent", [False, True])
def test_a_save_at_any_moment_of_a_listing_leaves_a_checkpoint_in_the_bucket(
    sender, monkeypatch, one_is_unsent
):
    steps = itertools.count(2)
    for moment in itertools.count():
        if one_is_unsent:
            sender.save(next(steps))
        calls = itertools.count()

        def look(*arguments, original, calls=calls, moment=moment, **options):
            if threading.current_thread() is threading.main_thread() and next(calls) == moment:
                sender.save(next(steps))
            return original(*arguments, **options)

        with monkeypatch.context() as patch:
            for name in ("scandir", "stat"):
                patch.setattr(os, name, functools.partial(look, original=getattr(os, name)))
            sender.mirror.push(as_trainer=True)
        assert any(name.endswith("state.json") for name in listed(sender.url)), moment
        assert sender.send() == sender.checkpoints.steps()
        if next(calls) <= moment:
            break
    assert moment > 5


def test_a_checkpoint_that_is_being_replaced_stays_in_the_bucket(sender):
    sender.checkpoints.path(1).rename(sender.checkpoints.folder / ".00000001.replaced")
    assert sender.send() == [1]


@on_s3
def test_training_goes_on_through_an_outage_and_through_errors(url, failing, monkeypatch, capsys):
    monkeypatch.setattr(mirror, "_PAUSES_BETWEEN_ATTEMPTS", (0.01,) * 50)
    for step in trainer(url).iterate():
        failing.write_text("1" if step.number < 9 else "0.05")
        while step.number == 8 and "Training goes on" not in capsys.readouterr().err:
            time.sleep(0.05)
    failing.write_text("0")
    assert_as_if_local(url)


@on_s3
def test_a_run_that_could_not_be_sent_is_sent_by_the_next_command(url, failing, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)  # Its own retries pause for seconds.
    with pytest.raises(GlassrunError, match="Cannot reach s3://runs.*safe in"):
        for _ in trainer(url).iterate():
            failing.write_text("1")
    failing.write_text("0")
    lease = json.loads(buckets.Bucket(url).read(".lease"))
    buckets.Bucket(url).write(".lease", json.dumps(lease | {"time": 0}).encode())
    assert list(trainer(url).iterate()) == []
    assert_as_if_local(url)


@on_s3
def test_a_second_trainer_is_refused_and_one_that_was_replaced_stops(url, monkeypatch):
    first = trainer(url, steps=10**6).iterate()
    next(first)
    monkeypatch.setenv("GLASSRUN_CACHE", "elsewhere")
    with pytest.raises(GlassrunError, match="Another trainer is running in s3://"):
        trainer(url).run()
    with pytest.raises(GlassrunError, match="has taken over"):
        for _ in first:
            buckets.Bucket(url).write(".lease", b'{"token": "another"}')


def test_an_evaluator_on_another_machine_follows_the_run(url):
    scored = []

    def watch():
        scored.extend(toys.evaluator().watch(url, toys.noisy_net))

    watcher = threading.Thread(target=watch, daemon=True)
    for step in trainer(url, steps=4, keep=None).iterate():
        if step.number == 3:
            watcher.start()
            while "eval/00000002.json" not in listed(url) and watcher.is_alive():
                time.sleep(0.1)
    watcher.join(60)
    assert [results["step"] for results in scored] == [2, 4]
    new_machine()
    assert Run(url).checkpoint("best").name in ("00000002", "00000004")


def test_left_out_weights_come_from_a_warm_start_in_a_bucket(url):
    def frozen():
        model = toys.plain_net()
        model[0].requires_grad_(False)
        return model

    toys.trainer(f"{url}/pre").run()
    *_, step = toys.trainer("fine", frozen, warm_start=f"{url}/pre", save_frozen=False).iterate()
    new_machine()
    toys.assert_identical(Run("fine").load(frozen).state_dict(), step.model.state_dict())


def on_a_machine_of_its_own(rank, url, steps, parallel):
    os.environ["GLASSRUN_CACHE"] = str(Path(f"machine-{rank}-{steps}").absolute())
    toys.trainer(url, steps=steps, parallel=parallel, save_every=3, keep=1).run()


@forks
def test_machines_that_share_only_the_bucket_train_and_resume(url):
    for steps, parallel in ((4, "fsdp"), (7, "ddp"), (10, "fsdp")):
        on_processes(2, on_a_machine_of_its_own, url, steps, parallel)
    torch.testing.assert_close(toys.weights(url), toys.weights(toys.trainer("local").run().path))


def test_a_run_in_a_bucket_is_forked_into_a_bucket(url):
    options = {"steps": 8, "save_every": 2, "keep": 1}
    toys.trainer(f"{url}/a", **options).run()
    before = listed(f"{url}/a")
    new_machine()
    edit = {"step": 5, "skip_steps": [7]}
    glassrun.debug.fork(toys.trainer(f"{url}/a", **options), f"{url}/b", **edit)
    new_machine()
    child = glassrun.debug.fork(toys.trainer(f"{url}/a", **options), f"{url}/b", **edit)
    assert child.run().steps == [8] and listed(f"{url}/a") == before
    assert "earlier/00000002/model.safetensors" in listed(f"{url}/b")
    assert glassrun.debug.diff(child, toys.trainer(f"{url}/a", **options)).step == 7


@pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
def test_a_fit_keeps_its_data_in_the_bucket(cli, url):
    rows = [f"{n % 7},{['no', 'yes'][n % 7 > 3]}" for n in range(40)]
    Path("a.csv").write_text("\n".join(["size,label", *rows]))
    hparams = "--hparams=hidden_sizes=[8],members=2,learning_rate=0.05,train_steps="
    assert f"serve --run-dir {url}\n" in cli("fit", "a.csv", "--run-dir", url, f"{hparams}8").stdout
    Path("a.csv").unlink()
    new_machine()
    assert len([*glassrun.predict(Run(url), [{"size": 1}])]) == 1
    assert not [*Path(os.environ["GLASSRUN_CACHE"]).rglob("*.tfrecord")]
    assert "from step 8" in cli("fit", "a.csv", "--run-dir", url, f"{hparams}9").stderr

    options = {"model": "linear", "train_steps": 1, "check": False}
    other = glassrun.train(data_dir=f"{url}/data", run_dir="other", **options)
    assert other.config["problem"] == "table"
    shutil.copytree("bucket", "fetched")
    assert Path(Run("fetched").records().paths[0]).is_relative_to(Path.cwd() / "fetched")
