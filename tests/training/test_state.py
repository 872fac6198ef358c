"""Whatever a hook or a loss can change is state."""

import json
import shutil
import types

import pytest
import torch
import toys
from ranks import forks, on_processes
from torch import nn
from torch.optim import lr_scheduler

import glassrun
from glassrun import GlassrunError, GlassrunWarning, InputReader, Run, every
from glassrun._training.step import context_of
from glassrun.summary import read_scalars


def stop_at(trainer, number):
    steps = trainer.iterate()
    while next(steps).number < number:
        pass
    steps.close()


def assert_resumes_exactly(folder, make, at=5, files=("model", "optimizer")):
    make(folder / "whole").run()
    stop_at(make(folder / "broken"), at)
    make(folder / "broken").run()
    for file in files:
        toys.assert_identical(*(toys.weights(folder / n, file=file) for n in ("whole", "broken")))


def with_backbone():
    backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).requires_grad_(False).eval()
    return nn.Sequential(backbone, nn.Dropout(0.2), nn.Linear(8, 3))


def modes(model):
    return [module.training for module in (model, model[0][1], model[1])]


def sample(step):
    step.model.eval()


def sample_and_switch_back(step):
    step.model.eval()
    step.model.train()


@pytest.mark.parametrize("hook", [sample, sample_and_switch_back])
def test_a_frozen_part_rests_whatever_a_hook_does_to_the_whole(tmp_path, hook):
    toys.trainer(tmp_path / "plain", with_backbone).run()
    for step in toys.trainer(tmp_path / "hooked", with_backbone, hooks={"h": hook}).iterate():
        assert modes(step.model) == [True, False, True]
        hook(step)
    toys.assert_identical(toys.weights(tmp_path / "plain"), toys.weights(tmp_path / "hooked"))
    assert not toys.weights(tmp_path / "plain")["0.1.running_mean"].any()


def test_modes_that_a_hook_sets_on_parts_are_kept(tmp_path):
    def switch(step):
        if step.number == 2:
            step.model[1].eval()
            step.model.eval()
        if step.number == 4:
            step.model[0].train()

    def make(**options):
        return toys.trainer(tmp_path, with_backbone, hooks={"switch": switch}, **options)

    seen = [modes(step.model) for steps in (3, 5) for step in make(steps=steps).iterate()]
    assert seen == [[True, False, True]] + [[True, False, False]] * 2 + [[True, True, False]] * 2


def test_a_model_that_arrives_in_evaluation_mode_trains_with_a_notice(tmp_path, capsys):
    (step,) = toys.trainer(tmp_path, with_backbone().eval(), steps=1).iterate()
    assert modes(step.model) == [True, True, True]
    assert "'0.1', arrived in evaluation mode" in capsys.readouterr().err


def test_a_module_that_was_loaded_in_between_resumes_in_its_modes(tmp_path):
    model = with_backbone()
    toys.trainer(tmp_path, model).run().load(model)
    (step,) = toys.trainer(tmp_path, model, steps=11).iterate()
    assert modes(step.model) == [True, False, True]


def test_the_average_of_bfloat16_weights_is_kept_in_float32(tmp_path):
    def loss(model, batch):
        return toys.loss(model, {**batch, "x": batch["x"].bfloat16()})

    def net():
        return toys.plain_net().bfloat16()

    hooks = {"eval": every(30, toys.evaluator(loss=loss))}
    options = {"ema": 0.9, "steps": 30, "hooks": hooks}
    expected = None
    for step in toys.trainer(tmp_path, net, loss, **options).iterate():
        if step.number == 1:
            expected = context_of(step).engine.state.average.weights["2.bias"].clone()
        else:
            expected.lerp_(step.model[2].bias.detach().float(), 9 / (9 + step.number))
    torch.testing.assert_close(toys.weights(tmp_path, file="average")["2.bias"], expected)
    logged = json.loads((tmp_path / "eval/00000030.json").read_text())["loss"]
    assert toys.evaluator(loss=loss).run(Run(tmp_path).load(net))["loss"] == logged


def test_a_thawed_weight_joins_the_average(tmp_path):
    thaw = {"thaw": lambda step: step.number == 3 and step.model.requires_grad_(True)}
    trainer = toys.trainer(tmp_path, with_backbone, ema=0.3, hooks=thaw, optimizer=toys.sgd)
    for step in trainer.iterate():
        weight = step.model[0][0].weight.detach()
        if step.number == 1:
            expected = weight.clone()
        expected.lerp_(weight, 1 - min(0.3, step.number / (9 + step.number)))
        with step.averaged() as model, step.averaged():
            torch.testing.assert_close(model[0][0].weight, expected)
    torch.testing.assert_close(Run(tmp_path).load(with_backbone)[0][0].weight, expected)


class Remembering(nn.Linear):
    """It carries a tensor and a count from step to step, outside its state_dict."""

    def __init__(self):
        super().__init__(4, 3)
        self.carried, self.temperature = None, 1.0
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def forward(self, x):
        before = 0 if self.carried is None else self.carried.detach()
        self.seen += 1
        self.carried = super().forward(x) + before / self.seen
        return self.carried / self.temperature


def test_plain_attributes_and_unsaved_buffers_resume(tmp_path):
    assert_resumes_exactly(tmp_path, lambda run_dir: toys.trainer(run_dir, Remembering))


def test_evaluating_leaves_a_carried_state_alone(tmp_path):
    hooks = {"eval": every(3, toys.evaluator(32))}
    toys.trainer(tmp_path / "watched", Remembering, hooks=hooks).run()
    toys.trainer(tmp_path / "plain", Remembering).run()
    toys.assert_identical(toys.weights(tmp_path / "watched"), toys.weights(tmp_path / "plain"))


def test_lazy_weights_are_averaged(tmp_path):
    def make(run_dir):
        return toys.trainer(run_dir, lambda: nn.Sequential(nn.LazyLinear(3)), ema=0.9)

    assert_resumes_exactly(tmp_path, make, files=("model", "average"))
    live, average = (toys.weights(tmp_path / "whole", file=name) for name in ("model", "average"))
    assert not torch.equal(live["0.weight"], average["0.weight"])


class Wrapper(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.inner = torch.optim.SGD(self.param_groups, momentum=0.9)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        self.inner.step()


def test_an_optimizer_inside_another_resumes_and_follows_the_schedule(tmp_path):
    options = {"optimizer": lambda model: Wrapper(model), "schedule": glassrun.Schedule("linear")}
    assert_resumes_exactly(tmp_path, lambda run_dir: toys.trainer(run_dir, **options))


def with_settings():
    model = toys.plain_net()
    model[0].function, model[0].settings = torch.cos, types.SimpleNamespace(heat=1)
    return model


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: model.__setitem__(1, nn.ReLU()), "1.class"),
        (lambda model: setattr(model[0], "function", torch.sin), "0.function"),
        (lambda model: setattr(model[0].settings, "heat", 2), "0.settings"),
    ],
)
def test_a_change_that_cannot_be_put_back_is_named(tmp_path, change, name):
    toys.trainer(tmp_path, with_settings, hooks={"change": lambda step: change(step.model)}).run()
    with pytest.warns(GlassrunWarning, match=f"training changed {name}"):
        toys.trainer(tmp_path, with_settings, steps=11).run()


def test_a_model_that_training_rebuilds_is_told_at_its_save(tmp_path):
    hooks = {"grow": lambda step: step.model.register_buffer("seen", torch.zeros(step.number))}
    with pytest.warns(GlassrunWarning, match=r"added, removed or resized \['seen'\]"):
        toys.trainer(tmp_path, hooks=hooks).run()


def test_a_changed_peak_of_one_cycle_applies_from_the_resume(tmp_path):
    def rates(run_dir, peak, steps):
        options = {"scheduler": lambda one: lr_scheduler.OneCycleLR(one, peak, total_steps=12)}
        trainer = toys.trainer(tmp_path / run_dir, steps=steps, **options)
        return [step.rates[0] for step in trainer.iterate()]

    rates("changed", 0.1, 5)
    assert rates("changed", 0.01, 10) == pytest.approx(rates("whole", 0.01, 10)[5:])


def test_a_scheduler_that_cannot_follow_an_added_group_says_so(tmp_path):
    def add(step):
        step.optimizers[0].add_param_group({"params": [*step.model[0].parameters()]})

    options = {"optimizer": lambda m: toys.sgd(m[2]), "scheduler": SCHEDULERS["one cycle"]}
    with pytest.raises(GlassrunError, match="OneCycleLR cannot follow"):
        toys.trainer(tmp_path, hooks={"add": every(3, add)}, **options).run()


def test_a_setting_that_a_hook_changed_is_loaded_too(tmp_path):
    def anneal(step):
        step.model[2].p = step.number / 100

    run = toys.trainer(tmp_path, toys.noisy_net, hooks={"anneal": anneal}).run()
    assert run.load(toys.noisy_net)[2].p == 0.1


def test_an_attribute_that_cannot_be_saved_is_named(tmp_path):
    def change(step):
        step.model[0].cache, step.model[0].size = object(), step.number

    toys.trainer(tmp_path, hooks={"change": change}).run()
    with pytest.warns(GlassrunWarning, match=r"0\.cache, which cannot be saved, so 0\.size"):
        toys.trainer(tmp_path, steps=11).run()


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, model, batch):
        logits = model(batch["x"])
        self.centre = self.centre.lerp(logits.detach().mean(0), 0.3)
        return nn.functional.cross_entropy(logits - self.centre, batch["y"])


def test_a_loss_with_state_resumes_and_watching_does_not_move_it(tmp_path):
    def make(run_dir):
        loss = Centred()
        watching = {"eval": toys.evaluator(loss=loss), "probes": glassrun.ProbeSummaries("0")}
        return toys.trainer(run_dir, loss=loss, hooks=watching if run_dir.name == "whole" else {})

    assert_resumes_exactly(tmp_path, make)


SCHEDULERS = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "multi-step": lambda o: lr_scheduler.MultiStepLR(o, [3, 7]),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=3), lr_scheduler.ExponentialLR(o, 0.8)], [3]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_gives_its_own_rates_times_the_schedule_across_a_resume(tmp_path, name):
    optimizer = torch.optim.AdamW(toys.plain_net().parameters())
    scheduler, expected = SCHEDULERS[name](optimizer), []
    for step in range(10):
        expected.append(optimizer.param_groups[0]["lr"] * min(1, (step + 1) / 7))
        optimizer.step()
        scheduler.step()
    options = {"scheduler": SCHEDULERS[name], "schedule": glassrun.Schedule(warmup=7)}
    attempts = (toys.trainer(tmp_path, steps=steps, **options) for steps in (5, 10))
    rates = [step.rates[0] for trainer in attempts for step in trainer.iterate()]
    assert rates == pytest.approx(expected)


def test_a_plateau_follows_the_monitored_metric_across_a_resume(tmp_path):
    def make(steps, mode="max"):
        return toys.trainer(
            tmp_path,
            steps=steps,
            optimizer=toys.sgd,
            scheduler=lambda one: lr_scheduler.ReduceLROnPlateau(one, mode, 0.5, patience=1),
            hooks={"eval": every(2, lambda step: {"accuracy": min(step.number, 4)})},
            monitor="accuracy",
        )

    rates = [step.rates[0] for steps in (6, 10) for step in make(steps).iterate()]
    assert rates == [0.1] * 8 + [0.05] * 2
    with pytest.raises(GlassrunError, match="needs mode='max'"):
        make(12, "min").run()


@pytest.mark.parametrize("name", ["lambda", "multi-step"])
def test_a_changed_rate_keeps_the_schedulers_decay(tmp_path, name):
    def rates(run_dir, rate, steps):
        options = {"optimizer": lambda m: torch.optim.SGD(m.parameters(), rate), "steps": steps}
        trainer = toys.trainer(tmp_path / run_dir, scheduler=SCHEDULERS[name], **options)
        return [step.rates[0] for step in trainer.iterate()]

    rates("changed", 0.1, 5)
    assert rates("changed", 0.2, 10) == pytest.approx(rates("whole", 0.2, 10)[5:])


def test_hooks_see_what_the_step_used(tmp_path):
    data, seen = toys.points(), []

    def look(step):
        norm = torch.stack([weight.grad.norm() for weight in step.model.parameters()]).norm()
        assert step.gradient_norm == pytest.approx(norm.item())
        assert (data["x"][step.examples] == step.batch["x"].numpy()).all()
        assert step.rates == [0.05] and step.optimizers[0].param_groups[0]["lr"] == 0.1
        seen.append(step.results.get("eval", {}).get("loss"))

    hooks = {"eval": every(2, toys.evaluator()), "look": look}
    for steps in (2, 4):
        toys.trainer(
            tmp_path, hooks=hooks, optimizer=toys.sgd, schedule=lambda _: 0.5, steps=steps
        ).run()
    first, second = read_scalars(tmp_path)["eval"]["loss"].values
    assert seen == pytest.approx([None, first, first, second])


class Ramped(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return super().forward(x) * min(1.0, glassrun.step_number() / 8)


def test_the_step_number_is_the_step_being_taken_or_that_of_the_weights(tmp_path):
    seen = []

    def loss(model, batch):
        seen.append(glassrun.step_number())
        return toys.loss(model, batch)

    evaluator = toys.evaluator(8, loss=loss)
    hooks = {"eval": every(2, evaluator)}
    run = toys.trainer(tmp_path, Ramped, loss, steps=4, hooks=hooks, save_every=2).run()
    early, late = run.load(Ramped, step=2), run.load(Ramped, step=4)
    evaluator.run(early)
    assert seen == [1, 2, 2, 3, 4, 4, 2]
    x = torch.ones(4)
    for model, share in ((early, 2 / 8), (late, 4 / 8)):
        torch.testing.assert_close(model(x), (model.weight @ x + model.bias) * share)


def test_the_step_number_needs_no_new_compilation(tmp_path):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=counting):
        toys.trainer(tmp_path / "compiled", Ramped, compile=True).run()
    toys.trainer(tmp_path / "eager", Ramped).run()
    assert len(graphs) == 1
    torch.testing.assert_close(
        toys.weights(tmp_path / "compiled"), toys.weights(tmp_path / "eager")
    )


def frozen_first():
    model = toys.plain_net()
    model[0].requires_grad_(False)
    return model


def test_left_out_weights_come_back_from_the_warm_start_or_it_is_named(tmp_path):
    toys.trainer(tmp_path / "here/pre").run()
    options = {"save_frozen": False, "warm_start": tmp_path / "here/pre"}
    *_, step = toys.trainer(tmp_path / "here/fine", frozen_first, **options).iterate()
    assert "0.weight" not in toys.weights(tmp_path / "here/fine")
    folder = shutil.move(tmp_path / "here", tmp_path / "there")
    toys.assert_identical(
        Run(folder / "fine").load(frozen_first).state_dict(), step.model.state_dict()
    )
    (more,) = toys.trainer(
        folder / "next", frozen_first, warm_start=folder / "fine", steps=1
    ).iterate()
    toys.assert_identical(more.model[0].weight, step.model[0].weight)
    shutil.rmtree(folder / "pre")
    with pytest.raises(GlassrunError, match=r"(?s)0\.weight.*warm start, .*pre"):
        Run(folder / "fine").load(frozen_first)


def test_other_frozen_weights_are_refused_wherever_the_model_is_rebuilt(tmp_path):
    def other():
        model = frozen_first()
        model[0].bias.data += 1
        return model

    run = toys.trainer(tmp_path / "a", frozen_first, save_frozen=False).run()
    glassrun.average_checkpoints(run)
    for rebuild in (
        lambda: run.load(other),
        lambda: run.load(other, step="average"),
        toys.trainer(run.path, other, save_frozen=False, steps=20).run,
        toys.trainer(tmp_path / "b", other, warm_start=run.path).run,
    ):
        with pytest.raises(GlassrunError, match=r"(?s)0\.bias.*model function"):
            rebuild()


def test_a_frozen_weight_that_a_hook_writes_to_is_saved(tmp_path):
    hooks = {"teach": lambda step: step.model[0].weight.data.mul_(0.9)}
    *_, step = toys.trainer(tmp_path, frozen_first, save_frozen=False, hooks=hooks).iterate()
    assert {"0.weight", "0.bias"} & set(toys.weights(tmp_path)) == {"0.weight"}
    toys.assert_identical(Run(tmp_path).load(frozen_first).state_dict(), step.model.state_dict())


def own_class(scale):
    namespace = {"nn": nn, "__name__": "mine"}
    exec(
        f"class Net(nn.Linear):\n def forward(s, x): return super().forward(x) * {scale}", namespace
    )
    return lambda: namespace["Net"](4, 3)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (
            toys.plain_net,
            lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)),
            "Tanh -> ReLU",
        ),
        (
            toys.noisy_net,
            lambda: nn.Sequential(*toys.noisy_net()[:2], nn.Dropout(), nn.Linear(8, 3)),
            r"2\.p: 0.3 -> 0.5",
        ),
        (own_class(1), own_class(2), "the code of Net"),
    ],
)
def test_another_model_under_the_same_weights_is_told(tmp_path, before, after, message):
    toys.trainer(tmp_path, before).run()
    toys.trainer(tmp_path, before, steps=11).run()
    with pytest.warns(GlassrunWarning, match=message):
        toys.trainer(tmp_path, after, steps=12).run()


def test_one_changed_row_of_any_dataset_is_told(tmp_path):
    rows = [{"x": x, "y": y} for x, y in zip(*toys.points().values(), strict=True)]
    for steps in (10, 11):
        toys.trainer(tmp_path, data=InputReader(rows, batch_size=8), steps=steps).run()
    rows[57] = rows[58]
    with pytest.warns(GlassrunWarning, match="other rows"):
        toys.trainer(tmp_path, data=InputReader(rows, batch_size=8), steps=12).run()


def test_a_restart_deletes_the_run_and_nothing_else(tmp_path):
    toys.trainer(tmp_path / "run", hooks={"old": toys.evaluator()}, steps=20).run()
    (tmp_path / "run/old/notes.txt").write_text("mine")
    with pytest.raises(GlassrunError, match="must be an nn.Module"):
        toys.trainer(tmp_path / "run", lambda: None, resume="restart").run()
    assert Run(tmp_path / "run").steps[-1] == 20
    assert toys.trainer(tmp_path / "run", toys.noisy_net, resume="restart").run().steps == [10]
    toys.trainer(tmp_path / "fresh", toys.noisy_net).run()
    toys.assert_identical(toys.weights(tmp_path / "run"), toys.weights(tmp_path / "fresh"))
    assert [path.name for path in (tmp_path / "run/old").iterdir()] == ["notes.txt"]
    assert read_scalars(tmp_path / "run")["train"]["loss"].steps.tolist() == [10]


class Summing:
    """Its state is of this process's own rows."""

    total = 0.0

    def __call__(self, step):
        self.total += step.batch["x"].sum().item()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def totals_of_a_process(rank, folder):
    totals = []
    for name, attempts in (("whole", [10]), ("broken", [4, 10])):
        for steps in attempts:
            toys.trainer(folder / name, hooks={"sum": (hook := Summing())}, steps=steps).run()
        totals.append(hook.total)
    nudge = {"nudge": lambda step: step.model[0].bias.data.add_(rank)}
    with pytest.warns(GlassrunWarning, match="processes hold different values"):
        toys.trainer(folder / "apart", hooks=nudge).run()
    return totals


@forks
def test_each_process_gets_its_own_hook_state_back_and_replicas_that_part_are_told(tmp_path):
    first, second = on_processes(2, totals_of_a_process, tmp_path)
    assert first[0] == first[1] != second[0] == second[1]


def test_the_average_takes_the_weights_place_within_autocast_too(tmp_path):
    steps = toys.trainer(tmp_path, lambda: nn.Linear(4, 3), ema=0.9, precision="bfloat16").iterate()
    step = next(one for one in steps if one.number == 5)
    x = step.batch["x"]
    with step.autocast():
        raw = step.model(x)
    with step.averaged() as model, step.autocast():
        averaged = model(x)
    assert not torch.equal(raw, averaged)
    with step.autocast():
        step.model(x)
        with step.averaged() as model:
            assert torch.equal(model(x), averaged)
        assert torch.equal(step.model(x), raw)
    steps.close()


def warmed_up(optimizer, length):
    warmup = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=length // 3)
    cosine = lr_scheduler.CosineAnnealingLR(optimizer, length - length // 3)
    return lr_scheduler.SequentialLR(optimizer, [warmup, cosine], [length // 3])


def two_decays(optimizer, length):
    linear = lr_scheduler.LinearLR(optimizer, 0.5, 0, length)
    return [lr_scheduler.ExponentialLR(optimizer, 0.9), linear]


OF_A_LENGTH = {
    "cosine": lambda o, length: lr_scheduler.CosineAnnealingLR(o, length, 1e-5),
    "linear": lambda o, length: lr_scheduler.LinearLR(o, 1, 0, length),
    "polynomial": lambda o, length: lr_scheduler.PolynomialLR(o, length, 2),
    "one cycle": lambda o, length: lr_scheduler.OneCycleLR(o, 0.1, total_steps=length),
    "sequence": warmed_up,
    "chain": lambda o, length: lr_scheduler.ChainedScheduler(two_decays(o, length)),
    "list": two_decays,
}


@pytest.mark.parametrize("name", OF_A_LENGTH)
def test_a_scheduler_of_a_new_length_gives_that_lengths_rates(tmp_path, name):
    def trainer(run_dir, length, steps):
        def scheduler(optimizer):
            return OF_A_LENGTH[name](optimizer, length)

        return toys.trainer(tmp_path / run_dir, steps=steps, scheduler=scheduler)

    def rates(*arguments):
        return [step.rates[0] for step in trainer(*arguments).iterate()]

    rates("run", 6, 6)
    assert rates("run", 12, 9) == rates("finished", 12, 9)[6:]
    assert rates("run", 15, 15) == rates("unfinished", 15, 15)[9:]
    for number in (3, 8, 12):
        assert glassrun.debug.rewind(trainer("run", 15, 15), number).exact


def test_a_group_that_training_added_keeps_its_rate_at_a_new_length(tmp_path):
    def add(step):
        if step.number == 2:
            step.optimizers[0].add_param_group({"params": [*step.model[0].parameters()]})

    def rates(length):
        options = {"optimizer": lambda m: toys.sgd(m[2]), "hooks": {"add": add}, "steps": length}
        options["scheduler"] = lambda one: lr_scheduler.LinearLR(one, 1, 0.5, length)
        return [step.rates for step in toys.trainer(tmp_path, **options).iterate()]

    rates(4)
    assert list(rates(8)[0]) == pytest.approx([0.075, 0.1 * 0.5 / 0.75])
