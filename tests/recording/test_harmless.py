"""Scripts that are held back work as if they wrote, and the user's folder stays as it was."""

import http.server
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from ranks import forks, on_processes

from glassrun._recording.harmless import note_created
from glassrun._recording.harmless.backstop import landlock_version
from glassrun._util.patching import Patches

SCRIPTS = Path(__file__).parent / "held"
START = """
import json, runpy, sys
from pathlib import Path
from glassrun._recording.harmless import backstop, hold_back

scratch, options = Path(sys.argv.pop(1)), json.loads(sys.argv.pop(1))
if not options.pop("landlock"):
    backstop.landlock_version = lambda: 0
hold_back(scratch, **options)
assert not {"torch", "numpy"} & set(sys.modules)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def fingerprint(folder):
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        content = path.read_bytes() if path.is_file() else None
        found[path] = (status.st_mode, status.st_mtime_ns, status.st_ctime_ns, content)
    return found


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    for name in ["old/1/weights", "old/2/weights", "made/weights", "data/a", "data/b", "log.txt"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "latest").symlink_to("old/2")
    (folder / "helper.py").write_text("VALUE = 1\n")
    with sqlite3.connect(folder / "results.db") as database:
        database.execute("create table results as select 1 as loss")
    database.close()
    return folder


def run(folder, *arguments, environment=None):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr
    return done.stdout


def held(project, script, *arguments, environment=None, landlock=False, **options):
    """Landlock is off unless asked for, so that the tests show what other kernels would do."""
    shutil.copy(SCRIPTS / script, project)
    before = fingerprint(project)
    options = json.dumps(options | {"landlock": landlock})
    with tempfile.TemporaryDirectory() as scratch:
        start = ("-c", START, scratch, options, script, *arguments)
        output = run(project, *start, environment=environment)
    if "allow_programs" not in options:
        assert fingerprint(project) == before
    return output


def test_a_script_sees_what_it_would_see_if_its_writes_happened(project, tmp_path):
    for area in range(40):
        shutil.copytree(project, tmp_path / "areas" / str(area), symlinks=True)
    (tmp_path / "areas").rename(project / "areas")
    twin = shutil.copytree(project, tmp_path / "twin", symlinks=True)
    shutil.rmtree(twin / "made")
    shutil.copy(SCRIPTS / "files.py", twin)
    seen = held(project, "files.py", hidden=[str(project / "made")])
    assert seen.splitlines() == run(twin, "-B", "files.py").splitlines()
    assert (twin / "at_exit").exists()


def test_what_cannot_be_held_back_is_refused(project, tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    subprocess.run(["git", "add", "log.txt"], cwd=project, check=True)
    os.utime(project / "log.txt", (1, 1))
    held(project, "refused.py", tmp_path / "report.html", landlock=True)
    assert (tmp_path / "report.html").read_text() == "ours"


def test_allowed_programs_really_run(project):
    held(project, "allowed.py", allow_programs=True, landlock=True)
    assert (project / "by_program").exists()
    assert not (project / "by_script").exists()


@pytest.mark.skipif(not landlock_version(), reason="The kernel has no Landlock")
def test_an_unknown_native_writer_fails(project):
    held(project, "unknown.py", landlock=True)


@pytest.mark.slow
def test_libraries_save_and_load_and_no_tracker_gets_a_run(project):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.command, self.path))
            self.send_error(404)

        do_POST = do_PUT = do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        environment = dict.fromkeys(["WANDB_BASE_URL", "MLFLOW_TRACKING_URI", "HF_ENDPOINT"], url)
        environment |= {"HF_HOME": str(project / "hf"), "HF_TOKEN": "dummy", "HF_HUB_OFFLINE": "0"}
        try:
            held(project, "libraries.py", url, environment=environment)
        finally:
            server.shutdown()
    assert [request for request in requests if request != ("GET", "/control")] == []
    assert requests


@pytest.mark.slow
def test_a_bucket_is_read_and_never_changed(project):
    moto = pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    environment = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
    try:
        held(project, "bucket.py", url, environment=environment)
    finally:
        server.stop()


@pytest.mark.long
def test_a_compiled_model_runs(project):
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(project / "cache")}
    held(project, "compiled.py", environment=environment, landlock=True)


@pytest.mark.slow
def test_real_questions_leave_a_busy_scripts_folder_as_it_was(project):
    shutil.copy(SCRIPTS / "busy.py", project)
    quiet = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}

    def glassrun(line):
        command = [sys.executable, "-m", "glassrun", *line.split()]
        return subprocess.run(
            command, cwd=project, env=os.environ | quiet, capture_output=True, text=True
        )

    glassrun("record --run-dir run busy.py --kill-at 40")
    said = glassrun("record --run-dir run busy.py --resume").stderr
    assert "resumed from step 32" in said and " lost " not in said
    assert "Next: glassrun explain --run-dir run busy.py\n" in said
    before = fingerprint(project)
    explained = glassrun("explain --run-dir run busy.py").stdout
    assert "Example 77:" in explained and "--pdb busy.py\n" in explained
    assert "findings" in json.loads(glassrun("check --json busy.py").stdout)
    rewind = "rewind --run-dir run --step 50 busy.py"
    assert "--allow-programs" in glassrun(f"{rewind} --sync").stderr
    assert "tells it to resume" in glassrun(f"{rewind} --resume").stderr
    assert fingerprint(project) == before


@forks
def test_new_files_are_noted_and_old_ones_are_not(project, monkeypatch):
    monkeypatch.chdir(project)
    on_processes(1, note_some_files, project)  # An audit hook cannot be removed, and is slow.


def note_some_files(_, project):
    import safetensors.torch
    import torch

    created, weights = [], {"weight": torch.ones(1)}
    with Patches() as patches:
        note_created(patches, created.append)
        Path("new/deep").mkdir(parents=True)
        Path("old").mkdir(exist_ok=True)
        Path("log.txt").write_text("again")
        torch.save(weights, "old/partial")
        Path("old/partial").rename("old/last.pt")
        safetensors.torch.save_file(weights, "new/model.safetensors")
        with pytest.raises(FileNotFoundError):
            Path("absent/file").touch()
        note_created(patches, lambda _: 1 / 0)
        Path("notes").write_text("")
    Path("later").touch()
    names = ["new", "new/deep", "old/partial", "old/last.pt", "new/model.safetensors", "notes"]
    assert [path for path in created if path.startswith(str(project))] == [
        str(project / name) for name in names
    ]


def test_a_refusal_that_the_script_swallows_is_still_told(project, monkeypatch):
    monkeypatch.chdir(project)
    lines = ["import os", "try: os.system('touch new')", "except OSError: pass"]
    (project / "quiet.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "glassrun", "check", "quiet.py"]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert "warning: The script starts the program `touch new`" in said
