import copy
import itertools

import pytest
import torch
import toys
from ranks import forks, on_processes
from torch import nn
from torch.nn import functional

import glassrun
from glassrun import GlassrunError, GlassrunWarning, InputReader, Run
from glassrun.summary import read_scalars

STEPS = 8


def reader():
    noise = torch.randn(101, 2, generator=torch.Generator().manual_seed(1))
    return InputReader({**toys.points(), "z": noise}, batch_size=12, seed=0)


def pair():
    torch.manual_seed(0)
    forger = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 4))
    critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return nn.ModuleDict({"forger": forger, "critic": critic})


def two_optimizers(model):
    return {name: torch.optim.SGD(part.parameters(), 0.1, 0.5) for name, part in model.items()}


def forger_loss(model, batch):
    return functional.softplus(-model["critic"](model["forger"](batch["z"]))).mean()


def critic_loss(model, batch):
    real, fake = model["critic"](batch["x"]), model["critic"](model["forger"](batch["z"]))
    return (functional.softplus(-real) + functional.softplus(fake)).mean()


def gan(update):
    update.backward(critic_loss, "critic")
    update.apply("critic")
    update.backward(forger_loss, "forger")
    update.apply("forger")


def gan_trainer(run_dir, **options):
    options = {"update": gan, "optimizer": two_optimizers, "steps": STEPS} | options
    return glassrun.Trainer(
        pair, options.pop("loss", forger_loss), reader(), run_dir=run_dir, **options
    )


def gan_by_hand(clip_norm=None):
    model = pair()
    optimizers = two_optimizers(model)
    for batch in itertools.islice(reader(), STEPS):
        for name, loss in (("critic", critic_loss), ("forger", forger_loss)):
            model.zero_grad()
            loss(model, batch).backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model[name].parameters(), clip_norm)
            optimizers[name].step()
    return model.state_dict()


@torch.no_grad()
def climb(model):
    gradients = [weight.grad for weight in model.parameters()]
    norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
    moves = [0.1 * gradient / norm for gradient in gradients]
    move(model, moves, 1)
    return moves


@torch.no_grad()
def move(model, moves, sign):
    for weight, amount in zip(model.parameters(), moves, strict=True):
        weight += sign * amount


def sam(update):
    update.backward()
    moves = climb(update.model)
    update.backward()
    move(update.model, moves, -1)
    update.apply()


def seeded_net():
    torch.manual_seed(0)
    return toys.plain_net()


def sam_trainer(run_dir, **options):
    options = {"update": sam, "optimizer": toys.sgd, "steps": STEPS} | options
    return toys.trainer(run_dir, seeded_net, data=reader(), **options)


def sam_by_hand():
    model = seeded_net()
    optimizer = toys.sgd(model)
    for batch in itertools.islice(reader(), STEPS):
        optimizer.zero_grad()
        toys.loss(model, batch).backward()
        moves = climb(model)
        optimizer.zero_grad()
        toys.loss(model, batch).backward()
        move(model, moves, -1)
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "options", [{}, {"microbatches": 5}, {"compile": True}, {"recompute": True}]
)
def test_a_gan_and_sam_match_hand_written_loops(tmp_path, options):
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        forged = gan_trainer(tmp_path / "gan", **options).run().load(pair)
        flat = sam_trainer(tmp_path / "sam", **options).run().load(seeded_net)
    torch.testing.assert_close(forged.state_dict(), gan_by_hand(), atol=1e-6, rtol=0)
    torch.testing.assert_close(flat.state_dict(), sam_by_hand(), atol=1e-6, rtol=0)


def test_a_rule_sees_unscaled_gradients_in_float16(tmp_path):
    trained = sam_trainer(tmp_path, precision="float16").run().load(seeded_net)
    torch.testing.assert_close(trained.state_dict(), sam_by_hand(), atol=2e-3, rtol=0)


def test_each_optimizer_is_clipped_by_itself_and_each_loss_is_logged(tmp_path):
    trained = gan_trainer(tmp_path, clip_norm=0.05).run().load(pair)
    torch.testing.assert_close(trained.state_dict(), gan_by_hand(0.05), atol=1e-6, rtol=0)
    assert {"loss", "critic/loss"} < set(read_scalars(tmp_path)["train"])


def spoiled_forger(update):
    def loss(model, batch):
        return forger_loss(model, batch) * torch.tensor(3.5 - update.number).sqrt()

    update.backward(critic_loss, "critic")
    update.apply("critic")
    update.backward(loss, "forger")
    update.apply("forger")


def both_rules_on_both_kinds_of_process(rank, folder):
    for parallel in ("ddp", "fsdp"):
        gan_trainer(folder / f"gan-{parallel}", parallel=parallel, microbatches=2).run()
        sam_trainer(folder / f"sam-{parallel}", parallel=parallel).run()
        with pytest.raises(glassrun.NonFiniteError, match="(?s)pass 2.*sqrt produced NaN"):
            gan_trainer(folder / f"nan-{parallel}", parallel=parallel, update=spoiled_forger).run()


@forks
@pytest.mark.filterwarnings("ignore:Training stopped after step 3")
def test_they_match_on_several_processes(tmp_path):
    on_processes(2, both_rules_on_both_kinds_of_process, tmp_path)
    three = gan_trainer(tmp_path / "three", update=spoiled_forger, steps=3).run().load(pair)
    for parallel in ("ddp", "fsdp"):
        for name, model, expected in (
            ("gan", pair, gan_by_hand()),
            ("sam", seeded_net, sam_by_hand()),
            ("nan", pair, three.state_dict()),
        ):
            trained = Run(tmp_path / f"{name}-{parallel}").load(model).state_dict()
            torch.testing.assert_close(trained, expected, atol=1e-6, rtol=0)


def test_a_later_phase_that_is_not_finite_undoes_the_earlier_one(tmp_path):
    gan_trainer(tmp_path / "three", update=spoiled_forger, steps=3).run()
    with pytest.raises(
        glassrun.NonFiniteError, match=r"(?s)Step 4 .*pass 2.*sqrt.*test_update_rules"
    ):
        gan_trainer(tmp_path / "stops", update=spoiled_forger).run()
    with pytest.warns(GlassrunWarning, match="not finite"):
        gan_trainer(tmp_path / "skips", update=spoiled_forger, nonfinite="skip").run()
    for name, file in itertools.product(("stops", "skips"), ("model", "optimizer")):
        toys.assert_identical(*(toys.weights(tmp_path / run, file=file) for run in (name, "three")))


def test_weights_that_sam_has_moved_come_back_when_its_second_pass_fails(tmp_path):
    passes = itertools.count(1)

    def loss(model, batch):
        return toys.loss(model, batch) + 0 / (6 - next(passes))

    with pytest.raises(ZeroDivisionError):
        sam_trainer(tmp_path, loss=loss).run()
    assert Run(tmp_path).steps == [2]
    resumed = sam_trainer(tmp_path).run().load(seeded_net)
    torch.testing.assert_close(resumed.state_dict(), sam_by_hand(), atol=1e-6, rtol=0)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), 0.3, max_iter=3, line_search_fn="strong_wolfe")


@pytest.mark.parametrize("rule", [None, lambda update: update.apply(closure=update.backward)])
def test_an_optimizer_with_a_closure_matches_its_own_loop_across_a_resume(tmp_path, rule):
    model = seeded_net()
    optimizer = lbfgs(model)
    for batch in itertools.islice(reader(), 4):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := toys.loss(model, batch)).backward()
            return loss

        optimizer.step(closure)
    for steps in (2, 4):
        run = sam_trainer(tmp_path, optimizer=lbfgs, update=rule, steps=steps).run()
    torch.testing.assert_close(
        run.load(seeded_net).state_dict(), model.state_dict(), atol=1e-4, rtol=0
    )


def test_a_rule_may_replace_the_batch(tmp_path):
    def relabelled(update):
        update.batch = {**update.batch, "y": torch.zeros_like(update.batch["y"])}
        update.backward()
        update.apply()

    model = sam_trainer(tmp_path, update=relabelled, steps=40).run().load(seeded_net)
    assert model(torch.randn(50, 4)).argmax(1).tolist() == [0] * 50


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda update: update.backward(critic_loss, "critc"), "Did you mean 'critic'"),
        (lambda update: update.apply(), "needs gradients"),
        (lambda update: None, "must call update.backward"),
        (lambda update: update.backward("critic"), r"loss\(model, batch\)"),
        (lambda u: (u.backward(critic_loss, "critic"), u.apply("forger")), "found no gradient"),
    ],
)
def test_mistakes_in_a_rule_are_named(tmp_path, rule, message):
    with pytest.raises(GlassrunError, match=message):
        gan_trainer(tmp_path, update=rule).run()


def test_a_rule_that_never_applies_is_told(tmp_path):
    with pytest.warns(GlassrunWarning, match="apply"):
        gan_trainer(tmp_path, update=lambda update: update.backward()).run()


def penalised(model, batch):
    x = batch["x"].detach().requires_grad_()
    outputs = glassrun.probe("outputs", model(x))
    (slope,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
    return functional.cross_entropy(outputs, batch["y"]) + slope.square().mean()


def test_a_loss_that_takes_gradients_is_evaluated_and_probed(tmp_path):
    hooks = {"eval": toys.evaluator(loss=penalised), "probes": glassrun.ProbeSummaries("outputs")}
    model = toys.trainer(tmp_path / "a", loss=penalised, hooks=hooks).run().load(toys.plain_net)
    toys.trainer(tmp_path / "b", loss=penalised).run()
    toys.assert_identical(toys.weights(tmp_path / "a"), toys.weights(tmp_path / "b"))
    logged = read_scalars(tmp_path / "a")
    whole = {name: torch.from_numpy(one) for name, one in toys.points(37, seed=1).items()}
    assert logged["eval"]["loss"].values[-1] == pytest.approx(penalised(model, whole).item())
    assert len(logged["train"]["probes/outputs/mean"].values) == 10


def test_a_model_copied_in_a_hook_is_a_plain_one_of_its_own(tmp_path):
    copies = []
    hooks = {"copy": lambda step: copies.append(copy.deepcopy(step.model))}
    for step in toys.trainer(tmp_path, hooks=hooks, recompute=True, steps=2).iterate():
        copies[-1].eval()
        assert step.model.training and not copies[-1].training
    x = torch.ones(1, 4)
    assert not torch.equal(copies[0](x), copies[1](x))
