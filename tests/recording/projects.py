"""A user's folder of scripts, and real processes in it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path


def copy_scripts(folder):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(__file__).parent / "scripts", folder, ignore=ignored)


def python(folder, *words, status=0, input="", **variables):
    command, environment = [sys.executable, *map(str, words)], os.environ | variables
    done = subprocess.run(
        command, cwd=folder, env=environment, input=input, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done


def record(folder, run_dir, *words, **how):
    return python(folder, "-m", "glassrun", "record", "--run-dir", run_dir, *words, **how)


def contents(folder):
    paths = sorted(folder.rglob("*"))
    return {one: (one.stat().st_mtime_ns, one.is_file() and one.read_bytes()) for one in paths}


def weights_in(done):
    lines = [line for line in done.stdout.splitlines() if "weights " in line]
    assert lines
    return lines
