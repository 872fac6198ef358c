"""Checks glassrun on a GPU from the source tree, with no network and nothing installed.

python tests/offline.py download [--python 3.12]    # beforehand, where there is a network
python tests/offline.py run [--device cuda]         # on the machine with the GPU
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS_IN_ALL = 460
# They are large, and whoever has PyTorch has them too.
NEVER_DOWNLOADED = ("torch", "numpy", "pillow")
# Only their own code is needed. TensorBoard's server would bring 30 MB.
WITHOUT_DEPENDENCIES = ("tensorboard",)


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return [*project["dependencies"], "pytest>=7"]


def download(wheels, python, machine):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    pip += ["--dest", wheels, "--constraint", ROOT / "constraints.txt", "--only-binary=:all:"]
    pip += ["--python-version", python]
    pip += [f"--platform=manylinux{tag}_{machine}" for tag in ("2014", "_2_28")]
    wanted = [one for one in requirements() if not one.startswith(NEVER_DOWNLOADED)]
    alone = [one for one in wanted if one.startswith(WITHOUT_DEPENDENCIES)]
    subprocess.run([*pip, *(one for one in wanted if one not in alone)], check=True)
    subprocess.run([*pip, "--no-deps", *alone], check=True)
    print(f"Take {wheels} along with the source tree.")


def supply(wanted, wheels, target):
    """Unpack into `target` what this interpreter lacks or has too old. Returns what is left."""
    if not importlib.util.find_spec("packaging"):
        sys.path += map(str, wheels.glob("packaging-*.whl"))
    from packaging.requirements import Requirement
    from packaging.tags import sys_tags
    from packaging.utils import canonicalize_name, parse_wheel_filename

    tags, offers = set(sys_tags()), []
    for path in wheels.glob("*.whl"):
        name, version, _, built_for = parse_wheel_filename(path.name)
        offers += [(name, version, path)] if built_for & tags else []

    def find(name):
        found = importlib.metadata.distributions(name=name, path=[str(target), *sys.path])
        return next(iter(found), None)

    lacking, queue = [], list(map(Requirement, wanted))
    for need in queue:
        name, present = canonicalize_name(need.name), find(need.name)
        if need.marker and not need.marker.evaluate({"extra": ""}):
            continue
        if present and need.specifier.contains(present.version, prereleases=True):
            continue
        fitting = [(v, path) for one, v, path in offers if one == name and v in need.specifier]
        if not fitting:
            lacking.append(f"{need}" + (f" (it has {present.version})" if present else ""))
            continue
        print(f"Using {(path := max(fitting)[1]).name}")
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(target)
        importlib.invalidate_caches()
        if name not in WITHOUT_DEPENDENCIES:
            queue += map(Requirement, find(name).requires or ())
    return lacking


def stage(title, arguments, seconds, env):
    """Run Python for at most that long, and give a line for the summary unless it passed."""
    print(f"\n== {title}", flush=True)
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True) as process:
        try:
            return f"{title}: failed" if process.wait(seconds) else None
        except subprocess.TimeoutExpired:
            return f"{title}: stopped after {seconds:.0f} seconds"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run(wheels, device, packages):
    started = time.monotonic()

    def left():
        return max(1, SECONDS_IN_ALL - (time.monotonic() - started))

    print(f"Python {platform.python_version()} at {sys.executable}")
    if not importlib.util.find_spec("torch"):
        return "This interpreter lacks PyTorch. Name one that has it: make gpu PYTHON=..."
    for need in supply(requirements(), wheels, packages):
        print(f"Lacking: {need}. `make wheels` downloads all but {', '.join(NEVER_DOWNLOADED)}.")
    paths = [ROOT / "src", packages, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    env |= {"GLASSRUN_TEST_DEVICE": device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ready = (
        "import sys, pytest, torch; from glassrun import Trainer; "
        "print('PyTorch', torch.__version__, 'sees', torch.cuda.device_count(), 'GPUs.'); "
        f"sys.exit({device == 'cuda'} and not torch.cuda.is_available())"
    )
    if stage("Imports and devices", ["-c", ready], 60, env):
        return "Nothing was tested: this machine lacks a package named above, or a GPU."
    has_kernel = "import sys; from glassrun.records._kernel import COMPILED; sys.exit(not COMPILED)"
    build = ["setup.py", "--quiet", "build_ext", "--inplace"]
    if stage("The records kernel", ["-c", has_kernel], 20, env) and (
        not importlib.util.find_spec("Cython") or stage("Building it", build, 80, env)
    ):
        print("Lacking: Cython and a C compiler, so records are read by the slow plain path.")
    timed = "cpu" if device == "pretend" else device
    tests = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    tests += ["tests/devices/on_device", "tests/training/test_gpu.py"]
    troubles = [
        stage("Step times", ["benchmarks/gpu.py", "--device", timed], min(120, left()), env),
        stage("Tests and exact resume", tests, left(), env),
    ]
    print(f"\nDone in {time.monotonic() - started:.0f} seconds.")
    return "\n".join(filter(None, troubles)) or 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=["download", "run"])
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels")
    parser.add_argument("--python", default="3.12", help="The GPU machine's version.")
    parser.add_argument("--machine", default="x86_64", help="Its processor.")
    parser.add_argument("--device", default="cuda", choices=["cuda", "pretend"])
    options = parser.parse_args()
    if options.job == "download":
        download(options.wheels, options.python, options.machine)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(run(options.wheels.resolve(), options.device, Path(temporary)))
