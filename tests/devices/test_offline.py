"""The parts of `make gpu` that need no GPU."""

import os
import re
import runpy
import sys
import zipfile

import offline
import pytest


def write_wheel(folder, name, version, *needs, tag="py3-none-any"):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {one}" for one in needs)]
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))


def test_only_what_is_missing_or_too_old_comes_from_the_wheels(tmp_path):
    write_wheel(tmp_path, "absent", "2.0", "inner_part>=1", "unneeded; extra == 'docs'")
    write_wheel(tmp_path, "inner_part", "1.0")
    write_wheel(tmp_path, "numpy", "999.0")
    write_wheel(tmp_path, "rich", "999.0")
    write_wheel(tmp_path, "foreign", "1.0", tag="cp27-cp27m-win32")
    wanted = ["absent", "numpy", "rich>=999", "foreign", "pytest>=999"]
    lacking = offline.supply(wanted, tmp_path, tmp_path / "packages")
    assert {one.stem for one in tmp_path.glob("packages/*.py")} == {"absent", "inner_part", "rich"}
    assert lacking == ["foreign", f"pytest>=999 (it has {pytest.__version__})"]


@pytest.mark.parametrize(
    ("code", "seconds", "trouble"),
    [
        ("pass", 60, None),
        ("exit(3)", 60, "Job: failed"),
        ("import time; time.sleep(600)", 0, "Job: stopped after 0 seconds"),
    ],
)
def test_a_stage_that_fails_or_overruns_is_named(code, seconds, trouble):
    assert offline.stage("Job", ["-c", code], seconds, os.environ) == trouble


def test_the_benchmark_runs_on_a_cpu(monkeypatch, capsys, caplog):
    caplog.set_level("INFO", "glassrun")  # So that the level comes back.
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--device=cpu", "--steps=1", "--rounds=1"])
    runpy.run_path(str(offline.ROOT / "benchmarks/gpu.py"), run_name="__main__")
    compared = re.findall(r"(\w+), default: .* ratio \d", capsys.readouterr().out)
    assert compared == ["convnet", "transformer"]
