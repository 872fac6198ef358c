"""Small training loops with one fault each. Called with `bug=False`, each is its clean twin.

The finding must name the line that ends in `# here`. `free=False` marks the faults that only
`check` finds, since watching for them would slow a recorded run.
"""

import copy
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.optim import SGD, Adam
from torch.optim import lr_scheduler as schedules
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset


class Fault(NamedTuple):
    loop: Callable[[bool], None]
    finding: str
    free: bool


FAULTS = {}


def fault(finding, free=True):
    def register(loop):
        FAULTS[loop.__name__] = Fault(loop, finding, free)
        return loop

    return register


def examples(count=48, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


def network():
    layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
    return nn.Sequential(*layers)


def parts():
    model = network()
    return model, Adam(model.parameters(), 0.01), DataLoader(examples(), 8, shuffle=True)


def held_out():
    return DataLoader(examples(24, seed=1), 8)


def update(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def train_epoch(model, optimizer, loader):
    model.train()
    for x, y in loader:
        update(model, optimizer, x, y)


@torch.no_grad()
def score(model, loader):
    model.eval()
    return sum(cross_entropy(model(x), y).item() for x, y in loader)


def adversaries():
    maker = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 6))
    judge = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))
    return maker, judge, Adam(maker.parameters()), Adam(judge.parameters())


def judged(scores, is_real):
    return binary_cross_entropy_with_logits(scores, torch.full_like(scores, is_real))


class Noisy(data.Dataset):
    def __init__(self, noise):
        self.clean, self.noise = examples(), noise

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        x, y = self.clean[index]
        return x + 0.1 * self.noise(), y


class Stream(data.IterableDataset):
    def __init__(self, is_sharded, shuffles=False):
        self.clean, self.is_sharded, self.shuffles = examples(), is_sharded, shuffles

    def __iter__(self):
        worker, numbers = data.get_worker_info(), list(range(len(self.clean)))
        if self.is_sharded and worker:
            numbers = numbers[worker.id :: worker.num_workers]
        if self.shuffles:
            random.shuffle(numbers)
        return (self.clean[number] for number in numbers)


# Gradients


@fault("missing-zero-grad")
def never_cleared(bug):
    model, optimizer, loader = parts()
    for x, y in loader:
        if not bug:
            optimizer.zero_grad()
        cross_entropy(model(x), y).backward()  # here
        optimizer.step()


@fault("missing-zero-grad")
def cleared_once_an_epoch(bug):
    model, optimizer, loader = parts()
    for _ in range(3):
        optimizer.zero_grad()
        for x, y in loader:
            cross_entropy(model(x), y).backward()  # here
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if not bug:
                model.zero_grad(set_to_none=False)


@fault("missing-zero-grad")
def a_head_outside_the_cleared_model(bug):
    model, head = network(), nn.Linear(3, 3)
    optimizer = SGD([*model.parameters(), *head.parameters()], 0.1)
    x, y = examples().tensors
    for _ in range(8):
        (model if bug else optimizer).zero_grad()
        cross_entropy(head(model(x)), y).backward()  # here
        optimizer.step()


@fault("missing-zero-grad")
def the_other_optimizer_cleared(bug):
    maker, judge, for_maker, for_judge = adversaries()
    for x, _ in parts()[2]:
        fake = maker(torch.randn(8, 4))
        for_judge.zero_grad()
        (judged(judge(x), True) + judged(judge(fake.detach()), False)).backward()
        for_judge.step()
        (for_judge if bug else for_maker).zero_grad()
        judged(judge(fake), True).backward()  # here
        for_maker.step()


@fault("missing-zero-grad")
def a_closure_that_does_not_clear(bug):
    model, (x, y) = nn.Linear(6, 3), examples().tensors
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=4)

    def closure():
        if not bug:
            optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()  # here
        return loss

    for _ in range(5):
        optimizer.zero_grad()
        optimizer.step(closure)


@fault("mixed-gradients")
def the_generators_loss_trains_the_discriminator(bug):
    maker, judge, for_maker, for_judge = adversaries()
    for x, _ in parts()[2]:
        fake = maker(torch.randn(8, 4))
        judged(judge(fake), True).backward()  # here
        for_maker.step()
        for_maker.zero_grad()
        if not bug:
            for_judge.zero_grad()
        (judged(judge(x), True) + judged(judge(fake.detach()), False)).backward()
        for_judge.step()
        for_judge.zero_grad()


@fault("discarded-gradients")
def cleared_before_the_step(bug):
    model, optimizer, loader = parts()
    for x, y in loader:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        if bug:
            optimizer.zero_grad()
        optimizer.step()  # here


@fault("discarded-gradients")
def cleared_during_accumulation(bug):
    model, optimizer, loader = parts()
    for _ in range(2):
        for number, (x, y) in enumerate(loader, 1):
            if bug or number % 2:
                optimizer.zero_grad()
            (cross_entropy(model(x), y) / 2).backward()  # here
            if number % 2 == 0:
                optimizer.step()


@fault("discarded-gradients")
def the_step_outside_the_loop(bug):
    model, optimizer, loader = parts()
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()  # here
            if not bug:
                optimizer.step()
        if bug:
            optimizer.step()


@fault("missing-backward")
def no_backward(bug):
    model, optimizer, loader = parts()
    for x, y in loader:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        if not bug:
            loss.backward()
        optimizer.step()  # here


@fault("discarded-gradients")
def the_step_before_backward(bug):
    model, optimizer, loader = parts()
    for x, y in loader:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        if bug:
            optimizer.step()  # here
        loss.backward()
        if not bug:
            optimizer.step()


@fault("missing-backward")
def a_loss_made_anew(bug):
    model, optimizer, loader = parts()
    for x, y in loader:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        (torch.tensor(loss.item(), requires_grad=True) if bug else loss).backward()
        optimizer.step()  # here


@fault("missing-step")
def no_step(bug):
    model, loader = network(), parts()[2]
    optimizer = Adam(model.parameters())  # here
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            if not bug:
                optimizer.step()


@fault("missing-step")
def one_of_two_optimizers_never_steps(bug):
    model, loader = network(), parts()[2]
    body = Adam(model[:2].parameters())  # here
    head = Adam(model[2:].parameters())
    for _ in range(3):
        for x, y in loader:
            model.zero_grad()
            cross_entropy(model(x), y).backward()
            head.step()
            if not bug:
                body.step()


@fault("repeated-step")
def two_steps(bug):
    model, optimizer, loader = parts()
    scaler = torch.amp.GradScaler("cpu")
    for x, y in loader:
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        if bug:
            optimizer.step()  # here


@fault("repeated-backward")
def two_backward_passes(bug):
    model, optimizer, loader = parts()
    for x, y in loader:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        if bug:
            loss.backward(retain_graph=True)
        loss.backward()  # here
        optimizer.step()


def accumulate(divided):
    model, loader = network(), parts()[2]
    optimizer = SGD(model.parameters(), 0.1)
    for _ in range(3):
        for number, (x, y) in enumerate(loader, 1):
            divided(cross_entropy(model(x), y)).backward()  # here
            if number % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()


@fault("accumulation-scale")
def accumulated_without_dividing(bug):
    accumulate(lambda loss: loss if bug else loss / 3)


@fault("accumulation-scale")
def accumulated_and_divided_twice(bug):
    accumulate(lambda loss: loss / 3 / 3 if bug else loss / 3)


@fault("kept-graphs")
def losses_summed(bug):
    (model, optimizer, loader), total = parts(), 0
    for x, y in loader:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        (loss / 2).backward()  # here
        optimizer.step()
        total += loss if bug else loss.detach()


@fault("kept-graphs")
def losses_listed(bug):
    (model, optimizer, loader), losses = parts(), []
    for x, y in loader:
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()  # here
        optimizer.step()
        losses.append(loss if bug else loss.item())


@fault("kept-graphs", free=False)
def a_state_that_is_never_detached(bug):
    model, state = nn.Linear(6, 3), torch.zeros(8, 3)
    optimizer, loader = SGD(model.parameters(), 0.1), parts()[2]
    for x, y in [*loader, *loader]:
        optimizer.zero_grad()
        state = torch.tanh(model(x) + (state if bug else state.detach()))
        cross_entropy(state, y).backward(retain_graph=True)  # here
        optimizer.step()


# Clipping and mixed precision


@fault("misplaced-clipping")
def clipped_before_backward(bug):
    model, optimizer, loader = parts()
    for x, y in loader:
        optimizer.zero_grad()
        if bug:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # here
        cross_entropy(model(x), y).backward()
        if not bug:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@fault("misplaced-clipping")
def clipped_after_the_step(bug):
    model, optimizer, loader = parts()
    for x, y in loader:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        if not bug:
            nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()
        if bug:
            nn.utils.clip_grad_value_(model.parameters(), 1.0)  # here


@fault("misplaced-clipping")
def clipped_through_a_spent_generator(bug):
    model, optimizer, loader = parts()
    weights = model.parameters() if bug else list(model.parameters())
    for x, y in loader:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)  # here
        optimizer.step()


@fault("misplaced-clipping")
def each_micro_batch_clipped(bug):
    model, optimizer, loader = parts()
    for _ in range(2):
        for number, (x, y) in enumerate(loader, 1):
            (cross_entropy(model(x), y) / 2).backward()
            if bug or number % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # here
            if number % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()


@fault("scaled-gradients")
def clipped_while_scaled(bug):
    (model, optimizer, loader), scaler = parts(), torch.amp.GradScaler("cpu")
    for x, y in loader:
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(x), y)).backward()
        if not bug:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # here
        scaler.step(optimizer)
        scaler.update()


@fault("scaled-gradients")
def stepped_past_the_scaler(bug):
    (model, optimizer, loader), scaler = parts(), torch.amp.GradScaler("cpu")
    for x, y in loader:
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(x), y)).backward()
        if bug:
            optimizer.step()  # here
        else:
            scaler.step(optimizer)
            scaler.update()


@fault("scaled-gradients", free=False)
def one_loss_left_unscaled(bug):
    (model, optimizer, loader), scaler = parts(), torch.amp.GradScaler("cpu")
    for x, y in loader:
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(x), y)).backward()
        penalty = model[0].weight.square().sum()
        (penalty if bug else scaler.scale(penalty)).backward()  # here
        scaler.step(optimizer)
        scaler.update()


@fault("scaled-gradients")
def unscaled_during_accumulation(bug):
    (model, optimizer, loader), scaler = parts(), torch.amp.GradScaler("cpu")
    for _ in range(2):
        for number, (x, y) in enumerate(loader, 1):
            scaler.scale(cross_entropy(model(x), y) / 2).backward()  # here
            if number % 2 == bug:
                scaler.unscale_(optimizer)
            if number % 2 == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()


@fault("mixed-precision")
def a_new_scaler_for_each_step(bug):
    (model, optimizer, loader), scaler = parts(), torch.amp.GradScaler("cpu")
    for x, y in loader:
        if bug:
            scaler = torch.amp.GradScaler("cpu")  # here
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()


@fault("mixed-precision")
def float16_without_a_scaler(bug):
    model, optimizer, loader = parts()
    for x, y in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16 if bug else torch.bfloat16):
            loss = cross_entropy(model(x), y)
        loss.backward()  # here
        optimizer.step()


@fault("mixed-precision")
def autocast_around_the_loop(bug):
    model, optimizer, loader = parts()
    with torch.autocast("cpu", cache_enabled=bug):
        for x, y in loader:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()  # here


# Optimizers


@fault("rebuilt-optimizer")
def a_new_optimizer_for_each_epoch(bug):
    model, optimizer, loader = parts()
    for epoch in range(3):
        if bug:
            optimizer = Adam(model.parameters(), 0.01 * 0.9**epoch)  # here
        train_epoch(model, optimizer, loader)


@fault("rebuilt-optimizer")
def a_new_optimizer_for_each_step(bug):
    model, (x, y) = network(), examples().tensors
    for _ in range(6):
        optimizer = SGD(model.parameters(), 0.1, momentum=0.9 * bug)  # here
        update(model, optimizer, x, y)


@fault("rebuilt-optimizer")
def the_state_emptied_each_epoch(bug):
    model, loader = network(), parts()[2]
    optimizer = Adam(model.parameters())  # here
    initial = copy.deepcopy(optimizer.state_dict())
    for _ in range(3):
        optimizer.load_state_dict(initial if bug else optimizer.state_dict())
        train_epoch(model, optimizer, loader)


@fault("rebuilt-model", free=False)
def a_new_model_for_each_epoch(bug):
    model, optimizer, loader = parts()
    for epoch in range(3):
        if bug or epoch == 0:
            model = network()
            optimizer = Adam(model.parameters())  # here
        train_epoch(model, optimizer, loader)


@fault("stale-optimizer")
def the_optimizer_of_the_previous_model(bug):
    model, loader = network(), parts()[2]
    optimizer = Adam(model.parameters())  # here
    train_epoch(model, optimizer, loader)
    model = copy.deepcopy(model)
    train_epoch(model, optimizer if bug else Adam(model.parameters()), loader)


@fault("stale-optimizer")
def a_head_replaced_later(bug):
    model, loader = network(), parts()[2]
    optimizer = Adam(model.parameters())  # here
    train_epoch(model, optimizer, loader)
    model[-1] = nn.Linear(16, 3)
    if not bug:
        optimizer.add_param_group({"params": model[-1].parameters()})
    train_epoch(model, optimizer, loader)


@fault("stale-optimizer")
def unfrozen_but_not_optimized(bug):
    model, loader = network(), parts()[2]
    model[0].requires_grad_(False)
    optimizer = Adam(w for w in model.parameters() if w.requires_grad)  # here
    train_epoch(model, optimizer, loader)
    model[0].requires_grad_(True)
    if not bug:
        optimizer.add_param_group({"params": model[0].parameters()})
    train_epoch(model, optimizer, loader)


@fault("ignored-rate")
def the_rate_set_as_an_attribute(bug):
    model, loader = network(), parts()[2]
    optimizer = Adam(model.parameters())  # here
    for epoch in range(3):
        (vars(optimizer) if bug else optimizer.param_groups[0])["lr"] = 0.01 / (1 + epoch)
        train_epoch(model, optimizer, loader)


@fault("aliased-state", free=False)
def the_best_weights_not_copied(bug):
    model, optimizer, loader = parts()
    best = model.state_dict() if bug else copy.deepcopy(model.state_dict())  # here
    train_epoch(model, optimizer, loader)
    model.load_state_dict(best)


# Schedulers


@fault("scheduler-order")
def the_scheduler_before_the_optimizer(bug):
    model, optimizer, loader = parts()
    scheduler = schedules.StepLR(optimizer, 2)
    for _ in range(3):
        if bug:
            scheduler.step()  # here
        train_epoch(model, optimizer, loader)
        if not bug:
            scheduler.step()


@fault("idle-scheduler")
def the_scheduler_never_steps(bug):
    model, optimizer, loader = parts()
    scheduler = schedules.CosineAnnealingLR(optimizer, 3)  # here
    for _ in range(3):
        train_epoch(model, optimizer, loader)
        if not bug:
            scheduler.step()


@fault("idle-scheduler")
def the_scheduler_steps_after_the_loop(bug):
    model, optimizer, loader = parts()
    scheduler = schedules.StepLR(optimizer, 1)  # here
    for _ in range(3):
        train_epoch(model, optimizer, loader)
        if not bug:
            scheduler.step()
    scheduler.step()


@fault("stale-scheduler")
def the_scheduler_of_the_previous_optimizer(bug):
    model, optimizer, loader = parts()
    scheduler = schedules.ExponentialLR(optimizer, 0.9)  # here
    for epoch in range(4):
        if epoch == 1:
            optimizer = SGD(model.parameters(), 0.01)
            scheduler = scheduler if bug else schedules.ExponentialLR(optimizer, 0.9)
        train_epoch(model, optimizer, loader)
        scheduler.step()


@fault("rebuilt-scheduler")
def a_new_scheduler_for_each_epoch(bug):
    model, optimizer, loader = parts()
    for epoch in range(4):
        if bug or epoch == 0:
            scheduler = schedules.StepLR(optimizer, 2)  # here
        train_epoch(model, optimizer, loader)
        scheduler.step()


def scheduled(make, each_batch, each_epoch, epochs=4):
    model, optimizer, loader = parts()
    scheduler = make(optimizer)
    for epoch in range(epochs):  # noqa: B007
        for x, y in loader:
            update(model, optimizer, x, y)
            if each_batch:
                scheduler.step()
        if each_epoch:
            scheduler.step()


@fault("scheduler-period")
def a_step_schedule_moved_by_each_batch(bug):
    scheduled(lambda one: schedules.StepLR(one, 2, 0.5), bug, not bug)  # here


@fault("scheduler-period")
def an_exponential_schedule_moved_by_each_batch(bug):
    scheduled(lambda one: schedules.ExponentialLR(one, 0.7), bug, not bug)  # here


@fault("scheduler-period")
def milestones_moved_by_each_batch(bug):
    scheduled(lambda one: schedules.MultiStepLR(one, [2, 3]), bug, not bug)  # here


@fault("scheduler-period")
def a_cosine_moved_by_each_batch(bug):
    scheduled(lambda one: schedules.CosineAnnealingLR(one, 4), bug, not bug)  # here


@fault("scheduler-period")
def one_cycle_moved_by_each_epoch(bug):
    scheduled(lambda one: schedules.OneCycleLR(one, 0.01, 24), not bug, bug)  # here


@fault("scheduler-period")
def a_cosine_moved_by_each_epoch(bug):
    scheduled(lambda one: schedules.CosineAnnealingLR(one, 24), not bug, bug)  # here


@fault("scheduler-period")
def a_decay_that_ends_with_the_first_epoch(bug):
    def decay(step):
        return max(0, 1 - step / (6 if bug else 24))

    scheduled(lambda one: schedules.LambdaLR(one, decay), True, False)  # here


@fault("scheduler-period", free=False)
def a_warm_up_moved_by_each_epoch(bug):
    def warm_up(step):
        return min(1, (step + 1) / 12)

    scheduled(lambda one: schedules.LambdaLR(one, warm_up), not bug, bug)  # here


@fault("scheduler-period")
def moved_by_batches_and_by_epochs(bug):
    scheduled(lambda one: schedules.CosineAnnealingLR(one, 24), True, bug)  # here


@fault("scheduler-period")
def moved_by_each_micro_batch(bug):
    model, optimizer, loader = parts()
    scheduler = schedules.CosineAnnealingLR(optimizer, 4 * len(loader) // 3)  # here
    for _ in range(4):
        for number, (x, y) in enumerate(loader, 1):
            (cross_entropy(model(x), y) / 3).backward()
            if number % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if bug or number % 3 == 0:
                scheduler.step()


@fault("scheduler-period")
def a_plateau_judged_by_each_batch(bug):
    model, optimizer, loader = parts()
    scheduler = schedules.ReduceLROnPlateau(optimizer, patience=2)  # here
    for _ in range(3):
        for x, y in loader:
            loss = update(model, optimizer, x, y)
            if bug:
                scheduler.step(loss)
        if not bug:
            scheduler.step(loss)


@fault("scheduler-argument")
def a_loss_taken_for_the_epoch(bug):
    model, optimizer, loader = parts()
    scheduler = (schedules.StepLR if bug else schedules.ReduceLROnPlateau)(
        optimizer, 1 if bug else "min"
    )
    for _ in range(3):
        train_epoch(model, optimizer, loader)
        scheduler.step(score(model, held_out()))  # here


@fault("scheduler-argument")
def an_accuracy_that_should_fall(bug):
    model, optimizer, loader = parts()
    scheduler = schedules.ReduceLROnPlateau(optimizer, "min" if bug else "max")
    for epoch in range(3):
        train_epoch(model, optimizer, loader)
        val_acc = 0.5 + epoch / 10
        scheduler.step(val_acc)  # here


@fault("ignored-rate")
def the_schedule_overwritten(bug):
    model, optimizer, loader = parts()
    scheduler = schedules.ExponentialLR(optimizer, 0.9)  # here
    for _ in range(4):
        if bug:
            optimizer.param_groups[0]["lr"] = 0.01
        train_epoch(model, optimizer, loader)
        scheduler.step()


# Evaluation


@fault("left-in-eval-mode")
def no_train_after_the_evaluation(bug):
    model, optimizer, loader = parts()
    for _ in range(3):
        if not bug:
            model.train()
        for x, y in loader:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()  # here
            optimizer.step()
        score(model, held_out())


@fault("left-in-eval-mode")
def no_train_after_an_evaluation_without_a_loader(bug):
    (model, optimizer, _), (x, y) = parts(), examples().tensors
    for step in range(12):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()  # here
        optimizer.step()
        if step % 4 == 3:
            score(model, [(x, y)])
            model.train(not bug)


@fault("thawed-batch-norm")
def train_undoes_the_freezing(bug):
    model, optimizer, loader = parts()
    model[1].eval().requires_grad_(False)
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()  # here
            optimizer.step()
        score(model, held_out())
        model.train()
        model[1].train(bug)


@fault("evaluation-in-train-mode")
def no_eval_before_the_evaluation(bug):
    (model, optimizer, loader), other = parts(), held_out()
    for _ in range(2):
        train_epoch(model, optimizer, loader)
        if not bug:
            model.eval()
        with torch.no_grad():
            for x, _ in other:
                model(x)  # here


@fault("evaluation-in-train-mode")
def only_one_of_two_parts_in_eval_mode(bug):
    body, head, loader = network(), nn.Linear(3, 3), parts()[2]
    optimizer = Adam([*body.parameters(), *head.parameters()])
    for x, y in loader:
        update(lambda x: head(body(x)), optimizer, x, y)
    head.eval()
    body.train(bug)
    with torch.inference_mode():
        for x, _ in held_out():
            head(body(x))  # here


@fault("evaluation-in-train-mode")
def no_eval_without_a_loader(bug):
    (model, optimizer, _), (x, y), x_val = parts(), examples().tensors, torch.randn(9, 6)
    for _ in range(4):
        update(model.train(), optimizer, x, y)
        model.train(bug)
        with torch.no_grad():
            model(x_val)  # here


@fault("evaluation-with-gradients")
def no_no_grad(bug):
    model, optimizer, loader = parts()
    for _ in range(2):
        train_epoch(model, optimizer, loader)
        model.eval()
        with torch.set_grad_enabled(bug):
            for x, _ in held_out():
                model(x)  # here


@fault("training-on-held-out")
def one_function_for_both_splits(bug):
    (model, optimizer, train_loader), other = parts(), held_out()

    def run(loader, training):
        model.train(training)
        for x, y in loader:
            with torch.set_grad_enabled(training or bug):
                loss = cross_entropy(model(x), y)
            if training or bug:
                optimizer.zero_grad()
                loss.backward()  # here
                optimizer.step()

    for _ in range(2):
        run(train_loader, True)
        run(other, False)


@fault("training-on-held-out", free=False)
def the_validation_loader_is_trained_on(bug):
    (model, optimizer, train_loader), val_loader = parts(), held_out()
    for _ in range(2):
        model.train()
        for x, y in val_loader if bug else train_loader:  # here
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
        score(model, val_loader)


@fault("training-on-held-out")
def held_out_gradients_reach_the_next_step(bug):
    model, optimizer, loader = parts()
    for _ in range(3):
        model.train()
        for x, y in loader:
            cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        for x, y in held_out():
            cross_entropy(model(x.requires_grad_()), y).backward()  # here
        if not bug:
            optimizer.zero_grad()


@fault("training-on-held-out", free=False)
def one_model_for_all_folds(bug):
    (model, optimizer, _), whole = parts(), examples()
    for fold in range(3):
        if not bug:
            model, optimizer, _ = parts()
        kept = data.Subset(whole, [n for n in range(48) if n % 3 != fold])
        train_epoch(model, optimizer, DataLoader(kept, 8, shuffle=True))
        model.eval()
        with torch.no_grad():
            for x, _ in DataLoader(data.Subset(whole, range(fold, 48, 3)), 8):
                model(x)  # here


@fault("evaluation-on-training-data", free=False)
def the_training_loader_is_scored(bug):
    (model, optimizer, train_loader), val_loader = parts(), held_out()
    for _ in range(3):
        train_epoch(model, optimizer, train_loader)
        model.eval()
        with torch.no_grad():
            for x, _ in train_loader if bug else val_loader:
                model(x)  # here


@fault("augmented-evaluation", free=False)
def both_splits_share_the_augmentation(bug):
    (model, optimizer, _), noisy = parts(), Noisy(np.random.random)
    train_loader = DataLoader(data.Subset(noisy, range(32)), 8, shuffle=True)
    val_loader = DataLoader(data.Subset(noisy if bug else noisy.clean, range(32, 48)), 8)
    for _ in range(2):
        train_epoch(model, optimizer, train_loader)
        with torch.no_grad():
            for x, _ in val_loader:  # here
                model.eval()(x)


# Data and seeds


@fault("same-order")
def no_set_epoch(bug):
    (model, optimizer, _), dataset = parts(), examples(96)
    sampler = data.DistributedSampler(dataset, num_replicas=2, rank=0)
    loader = DataLoader(dataset, 8, sampler=sampler)
    for epoch in range(3):
        if not bug:
            sampler.set_epoch(epoch)
        for x, y in loader:  # here
            update(model, optimizer, x, y)


@fault("same-order")
def a_new_generator_for_each_epoch(bug):
    model, optimizer, _ = parts()
    for epoch in range(3):
        generator = torch.Generator().manual_seed(0 if bug else epoch)
        for x, y in DataLoader(examples(), 8, shuffle=True, generator=generator):  # here
            update(model, optimizer, x, y)


@fault("same-order", free=False)
def a_cycle_replays_the_first_epoch(bug):
    model, optimizer, loader = parts()
    stream = itertools.cycle(loader) if bug else itertools.chain(*[loader] * 3)  # here
    for x, y in itertools.islice(stream, 18):
        update(model, optimizer, x, y)


@fault("same-batch")
def a_new_iterator_for_each_step(bug):
    model, optimizer, _ = parts()
    loader = DataLoader(examples(), 8, shuffle=not bug)
    for _ in range(8):
        x, y = next(iter(loader))  # here
        update(model, optimizer, x, y)


@fault("same-batch", free=False)
def the_loop_ignores_its_batch(bug):
    model, optimizer, loader = parts()
    first = next(iter(loader))
    for batch in loader:  # here
        update(model, optimizer, *(first if bug else batch))


@fault("spent-iterator", free=False)
def one_iterator_for_all_epochs(bug):
    model, optimizer, loader = parts()
    batches = enumerate(loader) if bug else None
    for epoch in range(3):  # noqa: B007  # here
        for _, (x, y) in batches or enumerate(loader):
            update(model, optimizer, x, y)


@fault("reseeding")
def seeded_in_each_step(bug):
    (model, optimizer, _), (x, y) = parts(), examples().tensors
    for step in range(6):
        torch.manual_seed(0 if bug else step)  # here
        update(model, optimizer, x, y)


@fault("reseeding")
def seeded_in_each_epoch(bug):
    (model, optimizer, _), (x, y) = parts(), examples().tensors
    for epoch in range(3):
        np.random.seed(0 if bug else epoch)  # here
        for rows in np.random.permutation(48).reshape(6, 8):
            update(model, optimizer, x[rows], y[rows])


@fault("reseeding")
def the_evaluation_seeds_the_next_epoch(bug):
    model, optimizer, loader = parts()
    for _ in range(4):
        train_epoch(model, optimizer, loader)
        with torch.random.fork_rng(enabled=not bug):
            torch.manual_seed(0)  # here
            score(model, held_out())


@fault("duplicated-data")
def each_worker_yields_everything(bug):
    model, optimizer, _ = parts()
    for x, y in DataLoader(Stream(not bug), 8, num_workers=2):  # here
        update(model, optimizer, x, y)


@fault("duplicated-data")
def each_worker_yields_all_of_a_stream_with_equal_rows(bug):
    model, optimizer, _ = parts()
    loader = DataLoader(Stream(not bug), 8, num_workers=2, collate_fn=with_a_twin)
    for x, y in loader:  # here
        update(model, optimizer, x, y)


def with_a_twin(rows):
    return torch.utils.data.default_collate([rows[0], *rows])


@fault("duplicated-data", free=False)
def each_worker_shuffles_everything(bug):
    model, optimizer, _ = parts()
    for x, y in DataLoader(Stream(not bug, shuffles=True), 8, num_workers=2):  # here
        update(model, optimizer, x, y)


@fault("same-augmentation", free=False)
def workers_copy_a_generator(bug):
    model, optimizer, _ = parts()
    dataset = Noisy((np.random.default_rng(0) if bug else np.random).random)
    for x, y in DataLoader(dataset, 8, shuffle=True, num_workers=2):  # here
        update(model, optimizer, x, y)


@fault("same-augmentation", free=False)
def workers_seeded_by_their_number(bug):
    model, optimizer, _ = parts()

    def seed(worker):
        np.random.seed(worker if bug else torch.initial_seed() % 2**32)

    loader = DataLoader(Noisy(np.random.random), 8, True, num_workers=1, worker_init_fn=seed)
    for _ in range(2):
        for x, y in loader:  # here
            update(model, optimizer, x, y)
