"""The tools need only the protocol and a run directory. No Trainer takes part here."""

import numpy as np
import pytest
import torch
import toys
import troubled
from torch import nn

from glassrun import GlassrunWarning, debug
from glassrun._core.batch import Batch
from glassrun._core.journal_writer import JournalWriter
from glassrun._core.program import Program, State, StepResult
from glassrun._runs.checkpoints import RUN_FORMAT
from glassrun._runs.states import write_state
from glassrun._runs.store import Store


class PlainLoop(Program):
    def __init__(self, run_dir, data, activation=nn.ReLU):
        torch.manual_seed(0)
        self.run_dir, self.data = run_dir, {k: torch.tensor(v) for k, v in data.items()}
        self.model = nn.Sequential(nn.Linear(4, 16), activation(), nn.Linear(16, 3))
        self.optimizers, self.number = [torch.optim.Adam(self.model.parameters(), 0.02)], 0

    def state(self):
        return State(self.number, self.model.state_dict(), self.optimizers[0].state_dict())

    def restore(self, state):
        self.number = state.step
        self.model.load_state_dict(state.model)
        self.optimizers[0].load_state_dict(state.optimizer)

    def batch(self, number):
        rows = np.arange(16 * number - 16, 16 * number)
        return Batch({name: one[rows] for name, one in self.data.items()}, 16, 16, rows)

    def loss(self, batch):
        return toys.loss(self.model, batch.data)

    def step(self, batch):
        self.model.zero_grad()
        (loss := self.loss(batch)).backward()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), torch.inf)
        if not batch.skipped:
            self.optimizers[0].step()
        self.number += 1
        return StepResult(loss.item(), norm.item(), [0.02])


def recorded(program, steps=80):
    """Train, and write what a run directory must hold. Returns each step's loss."""
    store, journal, losses = Store(program.run_dir), JournalWriter(program.run_dir), {}
    store.path.mkdir()
    store.write_config({"format": RUN_FORMAT, "trainer": {}})
    for number in range(1, steps + 1):
        if number % 30 == 1:
            write_state(store.checkpoints.path(number - 1), program.state())
        journal.add(number, result := program.step(program.batch(number)))
        losses[number] = result.loss
    journal.write()
    return losses


def test_any_step_is_rewound_exactly_and_the_program_is_given_back(tmp_path):
    losses = recorded(program := PlainLoop(tmp_path / "run", toys.points(1600)))
    before = program.state().copy()
    for step in (1, 31, 47):
        moment = debug.rewind(program, step)
        assert (moment.loss, moment.exact) == (losses[step], True)
        assert moment.examples == list(range(16 * step - 16, 16 * step))
        with moment.seeded():
            assert toys.loss(moment.model, moment.batch).item() == losses[step]
    after = program.state()
    assert after.step == 80
    toys.assert_identical(
        (after.model, after.optimizer["state"]), (before.model, before.optimizer["state"])
    )


def test_a_replay_of_other_code_is_not_taken_for_the_run(tmp_path):
    recorded(PlainLoop(tmp_path / "run", toys.points(1600)))
    with pytest.warns(GlassrunWarning, match="does not reproduce the run: at step 31"):
        assert not debug.rewind(PlainLoop(tmp_path / "run", toys.points(1600), nn.Tanh), 35).exact


def test_a_spike_is_explained(tmp_path):
    recorded(program := PlainLoop(tmp_path / "run", troubled.spoiled_points(spoiled=[1000])))
    found = debug.explain(program)
    assert (found.step, found.cause, found.examples) == (63, "data", [1000])


def test_two_runs_part_where_their_data_or_their_models_do(tmp_path):
    clean = PlainLoop(tmp_path / "clean", toys.points(1600))
    spoiled = PlainLoop(tmp_path / "spoiled", troubled.spoiled_points(spoiled=[700]))
    smooth = PlainLoop(tmp_path / "smooth", toys.points(1600), nn.Tanh)
    for program in (clean, spoiled, smooth):
        recorded(program)
    by_data, by_model = debug.diff(clean, spoiled), debug.diff(clean, smooth)
    assert by_data.step == 44 and "in the examples [700]" in by_data.where
    assert by_model.step == 1 and by_model.where.startswith("the output of 1 differs")
