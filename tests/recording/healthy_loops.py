"""Training loops that look like faults, and have none."""

import copy
import itertools

import numpy as np
import torch
from recording.loop_faults import (
    adversaries,
    examples,
    held_out,
    judged,
    network,
    parts,
    scheduled,
    score,
    train_epoch,
    update,
)
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import SGD, Adam, swa_utils
from torch.optim import lr_scheduler as schedules
from torch.utils import data
from torch.utils.data import DataLoader

HEALTHY = {}


def healthy(loop):
    HEALTHY[loop.__name__] = loop
    return loop


@healthy
def gradients_cleared_by_hand():
    for clear in (lambda w: setattr(w, "grad", None), lambda w: w.grad.data.zero_()):
        model, optimizer, loader = parts()
        for x, y in loader:
            cross_entropy(model(x), y).backward()
            optimizer.step()
            for weight in model.parameters():
                clear(weight)


@healthy
def accumulation_with_a_remainder():
    for steps_at_the_end in (False, True):
        model, optimizer, loader = parts()
        for _ in range(4):
            optimizer.zero_grad()
            for number, (x, y) in enumerate(loader, 1):
                (cross_entropy(model(x), y) / 4).backward()
                if number % 4 == 0 or (steps_at_the_end and number == len(loader)):
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()


@healthy
def accumulation_that_divides_the_gradients():
    model, optimizer, loader = parts()
    for _ in range(4):
        for x, y in loader:
            cross_entropy(model(x), y).backward()
        for weight in model.parameters():
            weight.grad.data /= len(loader)
        optimizer.step()
        optimizer.zero_grad()


@healthy
def a_gan_with_several_critic_steps_and_a_penalty():
    (maker, judge, for_maker, for_judge), loader = adversaries(), parts()[2]
    for _ in range(3):
        for number, (x, _) in enumerate(loader):
            judge.zero_grad()
            judged(judge(x.requires_grad_()), True).backward()
            judged(judge(maker(torch.randn(8, 4))), False).backward()
            (slope,) = torch.autograd.grad(judge(x).sum(), x, create_graph=True)
            slope.square().mean().backward()
            nn.utils.clip_grad_norm_(judge.parameters(), 1.0)
            for_judge.step()
            if number % 2:
                judge.eval()
                maker.zero_grad()
                judged(judge(maker(torch.randn(8, 4))), True).backward()
                nn.utils.clip_grad_norm_(maker.parameters(), 1.0)
                for_maker.step()
                judge.train()
        with torch.no_grad():
            maker(torch.randn(8, 4))


@healthy
def sharpness_aware_minimisation():
    model, optimizer, loader = parts()

    def gradients(x, y):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        return [0.01 * weight.grad for weight in model.parameters()]

    for x, y in loader:
        shifts = gradients(x, y)
        for weight, shift in zip(model.parameters(), shifts, strict=True):
            weight.data += shift
        gradients(x, y)
        for weight, shift in zip(model.parameters(), shifts, strict=True):
            weight.data -= shift
        optimizer.step()


@healthy
def adversarial_training():
    (model, optimizer, loader), val_loader = parts(), held_out()

    def attacked(x, y):
        model.eval()
        for _ in range(2):
            x = x.detach().requires_grad_()
            cross_entropy(model(x), y).backward()
            x = x + 0.01 * x.grad.sign()
        return x.detach()

    for _ in range(3):
        for x, y in loader:
            x = attacked(x, y)
            update(model.train(), optimizer, x, y)
        for x, y in val_loader:
            model(attacked(x, y))


@healthy
def gradients_of_each_example_clipped():
    model, loader = nn.Linear(6, 3), parts()[2]
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in loader:
        sums = [torch.zeros_like(weight) for weight in model.parameters()]
        for row, label in zip(x, y, strict=True):
            optimizer.zero_grad()
            cross_entropy(model(row), label).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for total, weight in zip(sums, model.parameters(), strict=True):
                total += weight.grad
        for total, weight in zip(sums, model.parameters(), strict=True):
            weight.grad.data = total / 8
        optimizer.step()


@healthy
def gradients_set_by_hand():
    model, optimizer, loader = parts()
    for x, y in loader:
        gradients = torch.autograd.grad(cross_entropy(model(x), y), list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = gradient
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@healthy
def updates_by_hand_beside_an_optimizer():
    model, optimizer, loader = parts()
    for x, y in itertools.chain(loader, loader, loader):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad


@healthy
def the_norm_measured_by_clipping_at_infinity():
    model, optimizer, loader = parts()
    for x, y in loader:
        update(model, optimizer, x, y)
        nn.utils.clip_grad_norm_(model.parameters(), float("inf"))


@healthy
def a_scaler_that_skips_steps():
    (model, optimizer, loader), scaler = parts(), torch.amp.GradScaler("cpu", 2.0**24)
    scheduler = schedules.CosineAnnealingLR(optimizer, 18)
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()


@healthy
def a_fused_optimizer_and_a_disabled_scaler():
    for enabled in (True, False):
        (model, _, loader), scaler = parts(), torch.amp.GradScaler("cpu", enabled=enabled)
        optimizer = Adam(model.parameters(), fused=True)
        for x, y in loader:
            optimizer.zero_grad()
            scaler.scale(cross_entropy(model(x), y)).backward()
            if not enabled:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()


@healthy
def adam_and_then_lbfgs():
    model, (x, y) = nn.Linear(6, 3), examples().tensors
    first, second = Adam(model.parameters()), torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        second.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        return loss

    for _ in range(20):
        update(model, first, x, y)
    for _ in range(4):
        second.step(closure)


@healthy
def an_optimizer_around_another():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner = inner

        def step(self):
            self.inner.step()

    model, inner, loader = parts()
    optimizer, scheduler = Lookahead(inner), schedules.StepLR(inner, 1, 0.9)
    for _ in range(4):
        train_epoch(model, optimizer, loader)
        scheduler.step()


@healthy
def frozen_batch_norm():
    model, optimizer, loader = parts()
    for _ in range(3):
        model.train()
        model[1].eval()
        for x, y in loader:
            update(model, optimizer, x, y)
        score(model, held_out())


@healthy
def monte_carlo_dropout():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))
    optimizer, test_loader, x_test = Adam(model.parameters()), held_out(), torch.randn(9, 6)
    train_epoch(model, optimizer, parts()[2])
    with torch.no_grad():
        for _ in range(3):
            [model(x) for x, _ in test_loader]
        [[model(x) for _ in range(3)] for x, _ in test_loader]
        [model(x_test) for _ in range(5)]
        model.eval()[2].train()
        [model(x) for x, _ in test_loader]


@healthy
def a_mean_teacher():
    model, optimizer, loader = parts()
    teacher = copy.deepcopy(model)
    for _ in range(3):
        for (x, y), (unlabelled, _) in zip(loader, DataLoader(examples(seed=2), 8), strict=True):
            with torch.no_grad():
                guess, own = teacher(unlabelled), model(unlabelled)
            optimizer.zero_grad()
            agreement = mse_loss(model(unlabelled), (guess + own) / 2)
            (cross_entropy(model(x), y) + agreement).backward()
            optimizer.step()
        teacher.load_state_dict(model.state_dict())


@healthy
def q_learning():
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 3))
    target, optimizer = copy.deepcopy(model), Adam(model.parameters())
    for step in range(40):
        with torch.no_grad():
            value = model(torch.randn(1, 6))
        if step > 10 and step % 2:
            states = torch.randn(8, 6)
            optimizer.zero_grad()
            mse_loss(model(states), target(states).detach() + value).backward()
            optimizer.step()


@healthy
def an_actor_and_a_critic():
    actor, critic = nn.Linear(6, 2), nn.Linear(8, 1)
    for_actor, for_critic = Adam(actor.parameters()), Adam(critic.parameters())
    for step in range(16):
        states = torch.randn(8, 6)
        for_critic.zero_grad()
        critic(torch.randn(8, 8)).square().mean().backward()
        for_critic.step()
        for _ in range(2 * (step % 2)):
            for_actor.zero_grad()
            critic(torch.cat([states, actor(states)], 1)).mean().backward()
            for_actor.step()


@healthy
def cross_validation_that_resets_one_model():
    model, whole = network(), examples()
    initial = copy.deepcopy(model.state_dict())
    for fold in range(3):
        torch.manual_seed(0)
        model.load_state_dict(initial)
        optimizer = Adam(model.parameters())
        scheduler = schedules.StepLR(optimizer, 1)
        kept = data.Subset(whole, [n for n in range(48) if n % 3 != fold])
        train_epoch(model, optimizer, DataLoader(kept, 8, shuffle=True))
        scheduler.step()
        score(model, DataLoader(data.Subset(whole, range(fold, 48, 3)), 8))


@healthy
def folds_that_take_turns():
    whole, models = examples(), [network() for _ in range(3)]
    optimizers = [Adam(one.parameters()) for one in models]
    for _ in range(3):
        for fold, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            kept = data.Subset(whole, [n for n in range(48) if n % 3 != fold])
            train_epoch(model, optimizer, DataLoader(kept, 8, shuffle=True))
            val_loader = DataLoader(data.Subset(whole, range(fold, 48, 3)), 8)
            score(model, val_loader)


@healthy
def a_sweep_with_one_seed():
    for rate in (0.1, 0.01, 0.001):
        torch.manual_seed(0)
        model, _, loader = parts()
        train_epoch(model, Adam(model.parameters(), rate), loader)


@healthy
def staged_fine_tuning():
    model, _, loader = parts()
    model.requires_grad_(False)
    for layer in (model[4], model[1], model[0]):
        layer.requires_grad_(True)
        optimizer = Adam(w for w in model.parameters() if w.requires_grad)
        train_epoch(model, optimizer, loader)
        score(model, held_out())


@healthy
def federated_averaging():
    shared, local = network(), network()
    for _ in range(3):
        for seed in range(2):
            local.load_state_dict(shared.state_dict())
            train_epoch(local, Adam(local.parameters()), DataLoader(examples(seed=seed), 8))
        shared.load_state_dict(local.state_dict())


@healthy
def a_temperature_fitted_on_held_out_data():
    (model, optimizer, train_loader), val_loader = parts(), held_out()
    train_epoch(model, optimizer, train_loader)
    score(model, val_loader)
    temperature = nn.Parameter(torch.ones(()))
    calibrator = Adam([temperature])
    for _ in range(3):
        for x, y in val_loader:
            update(lambda x: model(x) / temperature, calibrator, x, y)


@healthy
def the_training_data_scored_too():
    (model, optimizer, train_loader), val_loader = parts(), held_out()
    for _ in range(3):
        train_epoch(model, optimizer, train_loader)
        score(model, train_loader)
        score(model, DataLoader(data.Subset(train_loader.dataset, range(16)), 8))
        score(model, val_loader)


@healthy
def averaged_weights():
    model, optimizer, loader = parts()
    average, late = swa_utils.AveragedModel(model), swa_utils.SWALR(optimizer, 0.005)
    early = schedules.CosineAnnealingLR(optimizer, 6)
    for epoch in range(6):
        train_epoch(model, optimizer, loader)
        average.update_parameters(model)
        (late if epoch > 3 else early).step()
    swa_utils.update_bn(loader, average)
    swa_utils.update_bn(loader, model)
    score(average, held_out())


@healthy
def a_warm_up_and_then_a_cosine():
    def make(optimizer):
        both = [
            schedules.LinearLR(optimizer, 0.1, 1, 4),
            schedules.CosineAnnealingLR(optimizer, 20),
        ]
        return schedules.SequentialLR(optimizer, both, [4])

    scheduled(make, True, False)


@healthy
def schedules_that_are_meant_for_batches():
    scheduled(lambda one: schedules.CyclicLR(one, 0.001, 0.01, 3), True, False)
    scheduled(lambda one: schedules.CosineAnnealingWarmRestarts(one, 6), True, False)
    scheduled(lambda one: schedules.StepLR(one, 12), True, False)
    scheduled(lambda one: schedules.ExponentialLR(one, 0.99), True, False)


@healthy
def schedules_that_are_meant_for_epochs():
    scheduled(lambda one: schedules.OneCycleLR(one, 0.01, 12), False, True, epochs=12)
    scheduled(lambda one: schedules.CosineAnnealingLR(one, 12), False, True, epochs=12)
    scheduled(lambda one: schedules.CosineAnnealingLR(one, 200), False, True)


@healthy
def restarts_at_fractions_of_an_epoch():
    model, optimizer, loader = parts()
    scheduler = schedules.CosineAnnealingWarmRestarts(optimizer, 2)
    for epoch in range(4):
        for number, (x, y) in enumerate(loader):
            scheduler.step(epoch + number / len(loader))
            update(model, optimizer, x, y)


@healthy
def a_cosine_within_each_epoch():
    model, optimizer, loader = parts()
    for _ in range(4):
        optimizer.param_groups[0]["lr"] = 0.01
        scheduler = schedules.CosineAnnealingLR(optimizer, len(loader))
        for x, y in loader:
            update(model, optimizer, x, y)
            scheduler.step()


@healthy
def a_resumed_schedule_wound_forward():
    model, optimizer, loader = parts()
    scheduler = schedules.StepLR(optimizer, 4)
    for _ in range(3):
        scheduler.step()
    for _ in range(3):
        train_epoch(model, optimizer, loader)
        scheduler.step()


@healthy
def truncated_backpropagation():
    model, state = nn.RNN(6, 3), None
    optimizer = Adam(model.parameters())
    for x, y in DataLoader(examples(96), 8):
        optimizer.zero_grad()
        output, state = model(x, None if state is None else state.detach())
        cross_entropy(4 * output, y).backward()
        optimizer.step()


@healthy
def an_evaluation_with_its_own_seed():
    (model, optimizer, _), (x, y) = parts(), examples().tensors
    for _ in range(5):
        update(model.train(), optimizer, x, y)
        state = np.random.get_state()
        np.random.seed(0)
        score(model, [(x + np.random.random(), y)])
        np.random.set_state(state)


@healthy
def one_batch_for_each_epoch_and_echoed_batches():
    model, optimizer, loader = parts()
    for _ in range(6):
        train_epoch(model, optimizer, DataLoader(examples(), 48))
    for x, y in loader:
        for _ in range(6):
            update(model, optimizer, x, y)


@healthy
def a_budget_of_steps_that_ends_the_first_epoch():
    model, optimizer, loader = parts()
    for epoch in range(100):
        train_epoch(model, optimizer, loader)
        if epoch == 0:
            break
