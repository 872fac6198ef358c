"""A DNC training step against the package `dnc`, at the same sizes (pip install --no-deps dnc).

Given a run of the problem `copy`, it prints exact match by length and number of slots instead.
"""

import argparse
import importlib
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

from glassrun import DNC, Run
from glassrun._recipes.dnc.problems import Copy

BATCH, TIME, INPUTS, HIDDEN, SLOTS, WIDTH = 16, 21, 6, 64, 32, 16

# This file has the name of the package that it is compared with.
sys.path[:] = [
    folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent
]


def speed():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs, targets = torch.randn(BATCH, TIME, INPUTS), torch.rand(BATCH, TIME, INPUTS).round()

    def trainer(model, forward):
        optimizer = torch.optim.Adam(model.parameters(), fused=True)

        def step():
            start = time.process_time()
            optimizer.zero_grad()
            outputs = forward(model)
            torch.nn.functional.binary_cross_entropy_with_logits(outputs, targets).backward()
            optimizer.step()
            return time.process_time() - start

        return step

    sizes = {"hidden_size": HIDDEN, "read_heads": 1}
    peer = importlib.import_module("dnc").DNC(
        INPUTS, **sizes, num_hidden_layers=1, nr_cells=SLOTS, cell_size=WIDTH
    )
    steps = {"dnc": trainer(peer, lambda model: model(inputs, reset_experience=True)[0])}
    for name, compiled in [("glassrun", False), ("glassrun, compile_cell", True)]:
        ours = DNC(INPUTS, INPUTS, **sizes, slots=SLOTS, width=WIDTH, compile_cell=compiled)
        steps[name] = trainer(ours, lambda model: model(inputs))
    first = {name: step() for name, step in steps.items()}
    # Taking turns spreads the machine's noise evenly.
    rounds = [{name: [step() for _ in range(5)] for name, step in steps.items()} for _ in range(12)]
    median = {name: statistics.median(t for one in rounds for t in one[name]) for name in steps}
    for name, seconds in median.items():
        print(
            f"{name:24}{seconds * 1e3:6.1f} ms of CPU a step, "
            f"{median['dnc'] / seconds:4.1f} times as fast (first step {first[name]:.1f} s)"
        )


def grid(run_dir):
    run = Run(run_dir)
    model, loss, all_slots = run.load(), run.recipe().loss, (10, 20, 40, 64, 128)
    print("length \\ slots" + "".join(f"{slots:6}" for slots in all_slots))
    for length in (10, 20, 40, 60, 80, 100):
        problem = Copy(min_length=length, max_length=length, eval_examples=100, seed=length)
        examples = list(problem.generate("eval"))
        batch = {name: torch.tensor(np.stack([e[name] for e in examples])) for name in examples[0]}
        row = []
        for model.slots in all_slots:
            with torch.no_grad():
                row.append(loss(model, batch)["exact_match"].compute())
        print(f"{length:14}" + "".join(f"{value:6.2f}" for value in row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", nargs="?")
    if run_dir := parser.parse_args().run_dir:
        grid(run_dir)
    else:
        speed()
