"""Runs tests on the oldest or the newest versions that pyproject.toml admits.

    python tests/versions.py oldest|newest [pytest's arguments]

Each has an environment of its own, `.venv-oldest` or `.venv-newest`. uv fills it, since it fetches
PyTorch in a fraction of pip's time.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHONS = {"oldest": "3.11", "newest": "3.14"}
UV = [sys.executable, "-m", "uv", "--quiet"]


def floors():
    """The least version of each dependency that states one, users' extras included."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    groups = [project["dependencies"], *(extras[name] for name in extras if name != "test")]
    stated = (re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", one) for group in groups for one in group)
    return dict(match.groups() for match in stated if match)


def prepare(which, folder):
    """Install glassrun and what its tests need in `folder`, and return that Python."""
    python, pins = folder / "bin" / "python", floors() if which == "oldest" else {}
    if pins:
        pins["torch"] += ".*"  # conda-forge keeps only the last patch of a release
    if not python.exists() and shutil.which("micromamba"):
        # Its CPU build of PyTorch is a small fraction of the usual one, which brings CUDA.
        packages = [f"pytorch={pins['torch']}=cpu_mkl*"] if pins and sys.platform == "linux" else []
        options = ["--quiet", "--yes", "--channel=conda-forge", f"--prefix={folder}"]
        run("micromamba", "create", *options, f"python={PYTHONS[which]}", *packages)
        if packages:
            # It needs its own C++ library, and a wheel imported first would load the system's.
            load = f"import ctypes; ctypes.CDLL({str(folder / 'lib/libstdc++.so.6')!r})\n"
            (folder / f"lib/python{PYTHONS[which]}/site-packages/libstdcxx.pth").write_text(load)
    elif not python.exists():
        run(*UV, "venv", f"--python={PYTHONS[which]}", folder)
    choice = ["--upgrade"]
    if pins:
        (folder / "floors.txt").write_text("".join(f"{k}=={pin}\n" for k, pin in pins.items()))
        # No release of datasets, which only the tests use, admits this fsspec with this pyarrow.
        (folder / "forced.txt").write_text(f"fsspec[http]=={pins['fsspec']}\n")
        choice = [f"--constraint={folder / 'floors.txt'}", f"--override={folder / 'forced.txt'}"]
    run(*UV, "pip", "install", f"--python={python}", *choice, "--editable=.[test]")
    return python


def run(*command):
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


if __name__ == "__main__":
    which, *arguments = sys.argv[1:] or [""]
    if which not in PYTHONS:
        sys.exit(__doc__)
    python = prepare(which, ROOT / f".venv-{which}")
    run(python, "-c", "import sys, torch; print('PyTorch', torch.__version__, 'on', sys.version)")
    run(python, "-m", "pytest", *arguments)
