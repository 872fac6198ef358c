"""A generator of the user's own is state, wherever the model, the loss or a hook keeps it."""

import functools
import random
import types
import weakref

import numpy as np
import pytest
import torch
import toys
from torch import nn
from troubled import assert_relived, lived

import glassrun
from glassrun._core.generators import generators_in
from glassrun._core.reachable import reachable

MAKERS = {
    "default_rng": lambda: np.random.default_rng(1),
    "Philox": lambda: np.random.Generator(np.random.Philox(1)),
    "RandomState": lambda: np.random.RandomState(1),
    "Random": lambda: random.Random(1),
    "torch": lambda: torch.Generator().manual_seed(1),
}
SHARED = types.SimpleNamespace(generator=None)


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


class Noisy(nn.Linear):
    def __init__(self, make, lazily=False):
        super().__init__(4, 3)
        self.make, self.generator = make, None if lazily else make()

    def forward(self, x):
        self.generator = self.generator or self.make()
        return super().forward(x) * draw(self.generator)


def scaled_loss(generator, model, batch):
    return toys.loss(model, batch) * draw(generator)


def global_loss(model, batch):
    return scaled_loss(SHARED.generator, model, batch)


def options_for(place, make):
    generator = SHARED.generator = make()

    def shake(step):
        step.model[0].bias.data += draw(generator)

    def rule(update):
        update.backward()
        update.model[0].bias.grad += draw(generator)
        update.apply()

    def with_gradient_noise():
        model = toys.plain_net()
        model[0].bias.register_hook(lambda gradient: gradient + draw(generator))
        return model

    return {
        "gradient hook": {"model": with_gradient_noise},
        "model": {"model": lambda: Noisy(make)},
        "model, once called": {"model": lambda: Noisy(make, lazily=True)},
        "partial": {"loss": functools.partial(scaled_loss, generator)},
        "global": {"loss": global_loss},
        "hook": {"hooks": {"shake": shake}},
        "rule": {"update": rule},
    }[place]


PLACES = ["model", "model, once called", "partial", "global", "hook", "rule"]


@pytest.mark.parametrize(
    ("place", "kind"),
    [
        *zip(PLACES, [*MAKERS, "torch"], strict=True),
        ("model, once called", "torch"),
        ("gradient hook", "Random"),
    ],
)
def test_it_resumes_and_replays_exactly(tmp_path, place, kind):
    def trainer(name, steps=10):
        return toys.trainer(tmp_path / name, steps=steps, **options_for(place, MAKERS[kind]))

    seen = lived(whole := trainer("whole"))
    assert_relived(whole, seen, [3, 9])
    next(steps := trainer("cut").iterate())
    steps.close()
    trainer("cut").run()
    toys.assert_identical(toys.weights(tmp_path / "cut"), toys.weights(tmp_path / "whole"))


def test_it_draws_what_it_would_in_a_plain_loop_however_often_the_run_is_evaluated(tmp_path):
    generator, drawn = np.random.default_rng(1), []

    def loss(model, batch):
        number = generator.random()
        drawn.extend([number] if model.training else [])
        return toys.loss(model, batch)

    toys.trainer(tmp_path, loss=loss, hooks={"eval": toys.evaluator(loss=loss)}).run()
    assert drawn == np.random.default_rng(1).random(10).tolist()


class Sharing(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.bias.data += draw(SHARED.generator)

    def forward(self, x):
        return super().forward(x) * draw(SHARED.generator)


@pytest.mark.parametrize("model", [Sharing, lambda: Sharing()])
def test_a_question_leaves_alone_what_only_the_models_class_uses(tmp_path, model):
    SHARED.generator = random.Random(1)
    (trainer := toys.trainer(tmp_path, model)).run()
    before = SHARED.generator.getstate()
    assert glassrun.debug.rewind(trainer, 6).exact
    assert SHARED.generator.getstate() == before


def test_a_moment_draws_what_its_step_did_and_leaves_the_generator_alone(tmp_path):
    generator = np.random.default_rng()
    loss = functools.partial(scaled_loss, generator)
    (trainer := toys.trainer(tmp_path, lambda: Noisy(np.random.default_rng), loss)).run()
    before, moment = generator.bit_generator.state, glassrun.debug.rewind(trainer, 6)
    for _ in range(2):
        with moment.seeded():
            assert loss(moment.model, moment.batch).item() == moment.loss
    assert moment.exact and generator.bit_generator.state == before


def test_whatever_else_a_loss_holds_is_no_obstacle_to_finding_it():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    class Loss:
        settings = Settings()

        def __init__(self):
            self.gone = weakref.proxy(nn.Identity())
            self.table = [[(row, [column]) for column in range(300)] for row in range(300)]
            self.later = {"parts": [random.Random(0)]}

    assert list(generators_in({"loss": Loss()})) == ["loss.later.parts.0"]
    assert sum(1 for _ in reachable({"loss": Loss()})) < 110_000


def test_one_in_a_module_that_a_function_imported_is_found():
    helper = types.ModuleType("helper")
    helper.generator = random.Random(1)
    assert list(generators_in({"loss": lambda: helper.generator}).values()) == [helper.generator]
