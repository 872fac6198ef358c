"""Whether public training scripts, unchanged, can be recorded, replayed and checked.

python benchmarks/real_data/public_scripts.py CHECKOUTS WORK [--only NAME ...] [--stages STAGE ...]

public_list.py gives each script's repository, commit and command. Clone each repository into the
folder CHECKOUTS, under its own name, and check out that commit. Install glassrun with its `test`
extra, and torchvision, evaluate, gymnasium==0.29.1, tyro and jsonargparse[signatures].
This program fetches nothing, and does not write in CHECKOUTS. The scripts run in copies under WORK,
on stand-in data, and WORK/NAME keeps the output of each stage.

    plain    Runs the script with `python`, unless its command and libraries are as before.
    record   The weights after every update, in every process, are those of the plain run.
             Both runs are seeded from outside, in the same way. The later stages are not.
    rewind   The script is recorded again, and three steps from the middle are exact.
    check    Every finding is one that the list gives as true of the script.

After `rewind` and `check`, the script's folder must be the same, byte for byte.
"""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import torch
from public_list import REPOSITORIES, SCRIPTS

from glassrun._core.journal import read_journal

STAGES = "plain", "record", "rewind", "check"
OBSERVER = Path(__file__).resolve().parent / "observer"
LIBRARIES = "torch", "torchvision", "lightning", "transformers", "accelerate", "trl", "peft"
TIME_LIMIT = 600


class Failed(Exception):
    pass


class Trial:
    """One script. Each stage returns whether it passed, and a few words for the table."""

    def __init__(self, name, checkouts, work):
        self.script, self.checkouts = SCRIPTS[name], checkouts
        self.stand_ins, self.path = work / "stand_ins", work / name
        self.copy, self.run_dir = self.path / "copy", self.path / "run"
        self.folder = self.copy / self.script.folder

    def lay_out(self):
        """Makes a fresh copy of the script's folder, with its data."""
        shutil.rmtree(self.copy, ignore_errors=True)
        source = self.checkouts / self.script.folder
        shutil.copytree(source, self.folder, ignore=shutil.ignore_patterns(".git"))
        for place, build in self.script.data.items():
            if not (built := self.stand_ins / build.__name__).exists():
                self.stand_ins.mkdir(exist_ok=True)
                torch.manual_seed(0)
                build(built, self.checkouts)
            if built.is_dir():
                shutil.copytree(built, (self.folder / place).resolve(), dirs_exist_ok=True)
            else:
                shutil.copy(built, self.folder / place)

    def start(self, stage, *options, **variables):
        """Runs the script to its end, under glassrun unless plain. Returns standard output."""
        command = [sys.executable]
        if self.script.processes > 1:
            command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command += [f"--nproc-per-node={self.script.processes}"]
        if stage != "plain":
            command += ["-m", "glassrun", stage, *map(str, options)]
        command += self.script.command.split()
        variables |= {
            **self.script.variables,
            "OMP_NUM_THREADS": "1",
            "HF_HOME": str(self.copy / "cache"),
            "HF_HUB_OFFLINE": "1",
            "HF_EVALUATE_OFFLINE": "1",
        }
        settings = [f"{name}={value}" for name, value in variables.items()]
        line = f"cd {shlex.quote(str(self.folder))} && {shlex.join(settings + command)}\n"
        (self.path / f"{stage}.sh").write_text(line)
        out, err = self.path / f"{stage}.out", self.path / f"{stage}.err"
        with out.open("w") as stdout, err.open("w") as stderr:
            try:
                status = subprocess.run(
                    command,
                    cwd=self.folder,
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    timeout=TIME_LIMIT,
                ).returncode
            except subprocess.TimeoutExpired:
                raise Failed(f"no end in {TIME_LIMIT} s") from None
        return status, out.read_text()

    def train(self, stage, *options):
        """Returns each process's checksums."""
        self.lay_out()
        shutil.rmtree(checksums := self.path / "checksums", ignore_errors=True)
        checksums.mkdir()
        path = os.pathsep.join(filter(None, [str(OBSERVER), os.environ.get("PYTHONPATH")]))
        status, _ = self.start(stage, *options, PYTHONPATH=path, CHECKSUMS=str(checksums))
        seen = [json.loads(each.read_text()) for each in sorted(checksums.iterdir())]
        if status or len(seen) != self.script.processes:
            raise Failed(f"exit status {status}")
        return seen

    def ask(self, stage, *options):
        """Returns glassrun's answer."""
        before = self.contents()
        try:
            status, answer = self.start(stage, *options, "--json")
        finally:
            changed = sorted({path for path, _ in before ^ self.contents()})
        if changed:
            raise Failed(f"changed {len(changed)} files, such as {changed[0]}")
        try:
            return json.loads(answer)
        except json.JSONDecodeError:
            raise Failed(f"no answer, exit status {status}") from None

    def contents(self):
        return {
            (
                path.relative_to(self.copy),
                path.is_file() and hashlib.sha1(path.read_bytes()).digest(),
            )
            for path in self.copy.rglob("*")
        }

    def expected(self):
        commit = REPOSITORIES[self.script.folder.split("/")[0]][1]
        key = [commit, self.script.command, *map(metadata.version, LIBRARIES)]
        kept = self.path / "plain.json"
        if not kept.exists() or json.loads(kept.read_text())["key"] != key:
            kept.write_text(json.dumps({"seen": self.train("plain"), "key": key}))
        return json.loads(kept.read_text())["seen"]

    def plain(self):
        return True, f"{len(self.expected()[0]['updates'])} updates"

    def record(self):
        expected = self.expected()
        shutil.rmtree(self.run_dir, ignore_errors=True)
        is_same = self.train("record", "--run-dir", self.run_dir) == expected
        return is_same, "the same weights" if is_same else "other weights"

    def rewind(self):
        self.lay_out()
        shutil.rmtree(self.run_dir, ignore_errors=True)
        if status := self.start("record", "--run-dir", self.run_dir)[0]:
            raise Failed(f"the recording's exit status is {status}")
        if not (middle := len(read_journal(self.run_dir)) // 2):
            raise Failed("nothing was recorded")
        answer = self.ask("rewind", "--run-dir", self.run_dir, "--step", middle, "--steps", 3)
        is_exact = answer["exact"] is True and len(answer["losses"]) == 3
        origin = f"snapshot {answer['start']}" if answer["start"] else "the start"
        return is_exact, f"step {middle} {'exact' if is_exact else 'not exact'}, from {origin}"

    def check(self):
        if not self.copy.exists():
            self.lay_out()
        names = sorted({finding["name"] for finding in self.ask("check")["findings"]})
        words = [f"{name} ({'true' if name in self.script.faults else 'false'})" for name in names]
        return set(names) <= set(self.script.faults), ", ".join(words) or "no findings"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, default=SCRIPTS, metavar="NAME")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, metavar="STAGE")
    arguments = parser.parse_args()
    stages, passed = [stage for stage in STAGES if stage in arguments.stages], 0
    print("| script |", " | ".join(stages), "|\n|" + "---|" * (len(stages) + 1))
    for name in arguments.only:
        trial, cells = Trial(name, arguments.checkouts.resolve(), arguments.work.resolve()), []
        for stage in stages:
            try:
                cells.append(getattr(trial, stage)())
            except Failed as failure:
                cells.append((False, str(failure)))
        passed += all(is_good for is_good, _ in cells)
        words = [text if is_good else f"FAILS: {text}" for is_good, text in cells]
        print(f"| {name} |", " | ".join(words), "|", flush=True)
    print(f"\n{passed} of {len(arguments.only)} scripts pass: {', '.join(stages)}")


if __name__ == "__main__":
    main()
