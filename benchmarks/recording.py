"""What `glassrun record` adds to a step, its memory over a long run, and a late rewind's cost.

python benchmarks/recording.py [--parts steps long] [--turns 100] [--steps 1000000]

    steps  Three copies of recorded_script.py take turns, so that all meet the same noise: one
           plain, one recorded, and a second plain one, whose difference from the first is the
           error of the method. The mean is of all CPU time, in every thread, so it includes
           snapshots and writing. The median is of the turns' wall times.
    long   One recording of many tiny steps gives the peak memory so far at each tenth. Then four
           late steps are rewound, and each one's time is given less that of starting the script.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).resolve().with_name("recorded_script.py")
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
# Recording has costs by the step, the weight, the module and the batch's byte. One model is
# heavy in each. The numbers are the steps of a turn.
MODELS = {"tiny": 300, "wide": 5, "deep": 5, "pictures": 5}


def command(model, steps, *glassrun):
    words = [*(["-m", "glassrun", *glassrun] if glassrun else []), SCRIPT, model, steps]
    return [sys.executable, *map(str, words)]


def take_turns(commands, turns):
    """Returns, for each command, its CPU time so far and its wall time after each turn."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with contextlib.ExitStack() as stack:
        copies = [
            stack.enter_context(subprocess.Popen(each, env=ONE_THREAD, bufsize=0, **pipes))
            for each in commands
        ]
        reports = [[json.loads(copy.stdout.readline())] for copy in copies]
        for turn in range(turns):
            for offset in range(len(copies)):
                which = (turn + offset) % len(copies)
                copies[which].stdin.write(b"\n")
                reports[which].append(json.loads(copies[which].stdout.readline()))
        for copy in copies:
            copy.communicate()
    return reports


def step_costs(folder, turns):
    print(
        "| model | plain step | recording adds, mean | median | a second plain run, mean | median |"
    )
    print("|---|---|---|---|---|---|")
    for model, length in MODELS.items():
        steps, pause = (turns + 1) * length, ["--report-every", str(length), "--pause"]
        plain = command(model, steps) + pause
        recorded = command(model, steps, "record", "--run-dir", folder / model) + pause
        # The first turn, in which everything starts, is left out.
        reports = take_turns([plain, recorded, plain], turns)
        means = [(each[-1]["cpu"] - each[0]["cpu"]) / turns / length for each in reports]
        walls = [[turn["wall"] / length for turn in each[1:]] for each in reports]
        cells = [model, f"{means[0] * 1e3:.2f} ms"]
        for mean, wall in zip(means[1:], walls[1:], strict=True):
            median = statistics.median(a - b for a, b in zip(wall, walls[0], strict=True))
            for added in mean - means[0], median:
                cells.append(f"{added * 1e3:+.3f} ms ({added / means[0]:+.1%})")
        print("|", " | ".join(cells), "|", flush=True)


def timed(words):
    began = time.perf_counter()
    output = subprocess.run(words, env=ONE_THREAD, capture_output=True, text=True, check=False)
    if output.returncode:
        sys.exit(output.stderr)
    return time.perf_counter() - began, output.stdout


def long_run(folder, steps):
    run_dir, reports = folder / "long", ["--report-every", str(steps // 10)]
    whole, output = timed(command("tiny", steps, "record", "--run-dir", run_dir) + reports)
    peaks = [json.loads(line)["megabytes"] for line in output.splitlines()]
    size = sum(path.stat().st_size for path in run_dir.rglob("*")) / 1e6
    print(f"\n{steps:,} steps took {whole:.0f} s, and {size:.0f} MB on disk")
    print("peak memory at each tenth, in MB:", *(f"{peak:.0f}" for peak in peaks))
    start = min(timed(command("tiny", 1))[0] for _ in range(3))
    print(f"the script starts in {start:.1f} s")
    for share in 0.77, 0.88, 0.95, 0.999:
        step = int(steps * share)
        rewind = "rewind", "--run-dir", run_dir, "--step", step, "--json"
        seconds, output = timed(command("tiny", steps, *rewind) + reports)
        verdict = "exact" if json.loads(output)["exact"] else "NOT exact"
        cost = f"the start and {(seconds - start) / whole:.1%} of the run"
        print(
            f"rewinding step {step:,}: {verdict}, in {seconds:.1f} s, which is {cost}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=["steps", "long"], default=["steps", "long"])
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "steps" in arguments.parts:
            step_costs(Path(folder), arguments.turns)
        if "long" in arguments.parts:
            long_run(Path(folder), arguments.steps)


if __name__ == "__main__":
    main()
