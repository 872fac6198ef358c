"""Training programs that take `bad`: with it each has one planted fault, and without it none."""

import itertools
import os
import time
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import glassrun
from glassrun._checks import registry

FAULTS = {}
VOCABULARY = 24


def fault(finding, *words):
    """The check that must fire, and words that its message must hold."""

    def register(program):
        FAULTS[program.__name__] = program, finding, words
        return program

    return register


def found_by(name, trainer):
    """The message of this one check, or None if it passes. That is much quicker than all."""
    alone = {name: registry.all_checks()[name]._replace(unless=())}
    with mock.patch.object(registry, "_checks", alone):
        report = glassrun.debug.check(trainer)
    assert not report.not_run, report.not_run
    return report.findings[0].message if report.findings else None


def points(rows=384, seed=0):
    x = torch.randn(rows, 12, generator=torch.Generator().manual_seed(seed))
    return x, (x @ torch.randn(12, 4, generator=torch.Generator().manual_seed(99))).argmax(1)


def values():
    x = points()[0]
    return x, x[:, 0] * x[:, 1] + x[:, 2] - x[:, 3]


def tokens(rows=128, length=13):
    generator = torch.Generator().manual_seed(0)
    steps = torch.randint(1, 4, (rows, length), generator=generator)
    steps[:, 0] = torch.randint(0, VOCABULARY, (rows,), generator=generator)
    return steps.cumsum(1) % (VOCABULARY - 2) + 2


def padded():
    lengths = torch.randint(3, 14, (128,), generator=torch.Generator().manual_seed(1))
    return tokens() * (torch.arange(13) < lengths[:, None])


def loader(*columns, shuffle=True, batch_size=32):
    return DataLoader(TensorDataset(*columns), batch_size=batch_size, shuffle=shuffle)


def mlp(*after, outputs=4, activation=nn.ReLU, inputs=12):
    return nn.Sequential(nn.Linear(inputs, 32), activation(), nn.Linear(32, outputs), *after)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def squared_error(model, batch):
    return (model(batch[0]).squeeze(1) - batch[1]).square().mean()


def next_token(model, batch):
    return F.cross_entropy(model(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten())


def adam(rate, **options):
    return lambda model: torch.optim.AdamW(model.parameters(), rate, **options)


def program(model=None, loss=cross_entropy, data=None, held_out=None, **options):
    hooks = {"eval": glassrun.every(10, glassrun.Evaluator(loss, held_out))} if held_out else {}
    options = {"optimizer": adam(3e-3), "steps": 60, "run_dir": "unused", "hooks": hooks} | options
    data = loader(*points()) if data is None else data
    return glassrun.Trainer(mlp() if model is None else model, loss, data, **options)


class Net(nn.Module):
    """Some layers, and a function of them and the input."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def two_layers(run, **more):
    return Net(run, body=nn.Linear(12, 32), head=nn.Linear(32, 4), **more)


def language_model(mask=lambda square: square.triu(1), outputs=VOCABULARY):
    def run(net, ids):
        square = torch.ones(ids.size(1), ids.size(1), dtype=torch.bool, device=ids.device)
        return net.head(net.block(net.embed(ids), mask(square)))

    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return Net(run, embed=nn.Embedding(VOCABULARY, 16), block=block, head=nn.Linear(16, outputs))


def initialised(model, how):
    for weight in model.parameters():
        how(weight)
    return model


# Weights that never learn


@fault("unregistered-weights", "blocks.0.weight", "ModuleList")
def layers_in_a_list(bad):
    blocks = (list if bad else nn.ModuleList)([nn.Linear(12, 12)])
    return program(Net(lambda n, x: n.rest(n.blocks[0](x).relu()), blocks=blocks, rest=mlp()))


@fault("unregistered-weights", "anew")
def layer_made_in_forward(bad):
    rest, kept = mlp(), {} if bad else {"last": nn.Linear(4, 4)}

    def run(net, x):
        return (nn.Linear(4, 4).to(x.device) if bad else net.last)(net.rest(x).relu())

    return program(Net(run, rest=rest, **kept))


@fault("unregistered-weights", "optimizer")
def loss_with_a_weight_of_its_own(bad):
    scale = nn.Parameter(torch.ones(()))
    return program(
        loss=lambda model, batch: F.cross_entropy(model(batch[0]) * scale, batch[1]),
        optimizer=lambda model: torch.optim.Adam([*model.parameters(), *[scale][bad:]]),
    )


@fault("not-in-optimizer", "2.weight")
def head_left_out_of_the_optimizer(bad):
    return program(optimizer=lambda m: torch.optim.Adam((m[0] if bad else m).parameters()))


@fault("updated-twice", "0.weight")
def weight_in_two_optimizers(bad):
    def optimizers(m):
        return [torch.optim.Adam(part.parameters()) for part in (m[0], m if bad else m[2])]

    return program(optimizer=optimizers)


@fault("frozen-output", "2.weight")
def wrong_layer_frozen(bad):
    model = mlp()
    model[2 if bad else 0].requires_grad_(False)
    return program(model)


@fault("cut-off-weights", "body.weight", "detach")
def detached_features(bad):
    cut = torch.detach if bad else torch.clone
    return program(two_layers(lambda n, x: n.head(cut(n.body(x).relu()))))


@fault("unused-weights", "middle.weight")
def skipped_layer(bad):
    def run(n, x):
        hidden = n.body(x).relu()
        return n.head(hidden if bad else n.middle(hidden).relu())

    return program(two_layers(run, middle=nn.Linear(32, 32)))


@fault("zero-gradients", "round")
def rounding_without_straight_through(bad):
    def run(n, x):
        hidden = 3 * n.body(x)
        return n.head(hidden.round() if bad else hidden + (hidden.round() - hidden).detach())

    return program(two_layers(run))


@fault("identical-units", "symmetry")
def all_weights_zero(bad):
    model = mlp()
    initialised(model if bad else model[2], nn.init.zeros_)
    return program(model)


@fault("identical-units", "constant 0.05")
def constant_initialisation(bad):
    how = (lambda w: nn.init.constant_(w, 0.05)) if bad else lambda w: nn.init.normal_(w, 0, 0.05)
    return program(initialised(mlp(), how))


@fault("dead-units", "dead")
def negative_bias(bad):
    model = mlp()
    nn.init.constant_(model[0].bias, -5 if bad else 0)
    return program(model)


@fault("saturated-units", "tanh")
def saturated_tanh(bad):
    model = mlp(activation=nn.Tanh)
    nn.init.normal_(model[0].weight, 0, 5 if bad else 0.3)
    return program(model)


@fault("vanishing-gradients", "vanish")
def deep_sigmoids(bad):
    activation = nn.Sigmoid if bad else nn.Tanh
    layers = [part for _ in range(7) for part in (nn.Linear(12, 12), activation())]
    return program(nn.Sequential(*layers, nn.Linear(12, 4)))


# A loss that does not fit the output


@fault("loss-input", "twice", "logits")
def softmax_before_cross_entropy(bad):
    return program(mlp(nn.Softmax(1) if bad else nn.LogSoftmax(1)))


@fault("loss-input", "log-probabilities")
def logits_into_nll(bad):
    model = mlp() if bad else mlp(nn.LogSoftmax(1))
    return program(model, lambda model, batch: F.nll_loss(model(batch[0]), batch[1]))


@fault("loss-input", "probabilities, with no log")
def probabilities_into_nll(bad):
    model = mlp(nn.Softmax(1) if bad else nn.LogSoftmax(1))
    return program(model, lambda model, batch: F.nll_loss(model(batch[0]), batch[1]))


@fault("loss-input", "wrong dimension")
def softmax_over_the_batch(bad):
    model = mlp(nn.LogSoftmax(0 if bad else 1))
    return program(model, lambda m, b: -m(b[0]).gather(1, b[1][:, None]).mean())


@fault("loss-input", "axis of size 1")
def softmax_of_a_single_output(bad):
    x, y = points()
    model = mlp(nn.Softmax(1) if bad else nn.Sigmoid(), outputs=1)
    data = loader(x, (y > 1).float()[:, None])
    return program(model, lambda m, b: F.binary_cross_entropy(m(b[0]), b[1]), data)


@fault("loss-input", "Sigmoid is applied twice")
def sigmoid_before_bce_with_logits(bad):
    x, y = points()
    criterion = F.binary_cross_entropy_with_logits if bad else F.binary_cross_entropy
    data = loader(x, (y > 1).float()[:, None])
    return program(mlp(nn.Sigmoid(), outputs=1), lambda m, b: criterion(m(b[0]), b[1]), data)


@fault("loss-input", "relu")
def relu_on_the_logits(bad):
    return program(mlp(nn.ReLU() if bad else nn.Identity()))


@fault("loss-input", "KL")
def probabilities_into_kl(bad):
    teacher = mlp().requires_grad_(False)

    def loss(model, batch):
        student = (F.softmax if bad else F.log_softmax)(model(batch[0]), 1)
        wanted = teacher.to(student.device)(batch[0]).softmax(1)
        return F.kl_div(student, wanted, reduction="batchmean")

    return program(loss=loss)


@fault("broadcast", "[32, 32]")
def broadcast_by_hand(bad):
    loss = (lambda m, b: ((m(b[0]) - b[1]) ** 2).mean()) if bad else squared_error
    return program(mlp(outputs=1), loss, loader(*values()))


@fault("broadcast", "shape")
def broadcast_in_mse(bad):
    x, y = values()
    data = loader(x, y if bad else y[:, None])
    return program(mlp(outputs=1), lambda m, b: F.mse_loss(m(b[0]), b[1]), data)


@fault("loss-input", "Dropout is applied to the logits")
def dropout_after_the_last_layer(bad):
    return program(mlp(nn.Dropout()) if bad else mlp().insert(2, nn.Dropout()))


@fault("term-without-gradient", ".item()")
def penalty_through_item(bad):
    def loss(model, batch):
        penalty = sum(weight.square().sum() for weight in model.parameters())
        return cross_entropy(model, batch) + 1e-3 * (penalty.item() if bad else penalty)

    return program(loss=loss)


@fault("failing-step", "no gradient")
def loss_of_the_argmax(bad):
    return program(
        loss=(lambda m, b: (m(b[0]).argmax(1) != b[1]).float().mean()) if bad else cross_entropy
    )


@fault("loss-sign", "sign")
def likelihood_without_its_minus(bad):
    sign = 1 if bad else -1
    return program(loss=lambda m, b: sign * m(b[0]).log_softmax(1)[range(len(b[1])), b[1]].mean())


@fault("early-reduction", "is weighted", "faulty_programs.py:")
def focal_weight_of_the_mean(bad):
    def loss(model, batch):
        each = F.cross_entropy(model(batch[0]), batch[1], reduction="mean" if bad else "none")
        return ((1 - (-each).exp().detach()) ** 2 * each).mean()

    return program(loss=loss)


@fault("target-range", "sigmoid")
def bounded_output_for_unbounded_targets(bad):
    x, y = values()
    return program(
        mlp(nn.Sigmoid(), outputs=1), squared_error, loader(x, y if bad else y.sigmoid())
    )


@fault("target-range", "between 0 and 1")
def signs_as_binary_labels(bad):
    x, y = points()
    labels = (y > 1).float()[:, None]
    data = loader(x, 2 * labels - 1 if bad else labels)
    return program(mlp(outputs=1), glassrun.supervised(nn.BCEWithLogitsLoss()), data)


@fault("target-range", "real class")
def class_that_is_ignored(bad):
    return program(loss=lambda m, b: F.cross_entropy(m(b[0]), b[1], ignore_index=0 if bad else -1))


@fault("target-range", "multi-label")
def several_labels_into_cross_entropy(bad):
    x, criterion = points()[0], F.cross_entropy if bad else F.binary_cross_entropy_with_logits
    return program(loss=lambda m, b: criterion(m(b[0]), b[1]), data=loader(x, (x[:, :4] > 0) * 1.0))


@fault("not-finite", "NaN", "batch[0]")
def missing_value(bad):
    x, y = points()
    x[200, 3] = torch.nan if bad else 0
    return program(data=loader(x, y))


@fault("not-finite", "gradient", "epsilon")
def square_root_at_zero(bad):
    epsilon = 0 if bad else 1e-2

    def loss(model, batch):
        outputs = model(batch[0])
        distances = ((outputs[:, None] - outputs).square().sum(2) + epsilon).sqrt()
        return F.cross_entropy(outputs, batch[1]) + 0.01 * distances.mean()

    return program(loss=loss)


# Information that leaks


@fault("row-leak", "batch_first", "'lstm'")
def lstm_without_batch_first(bad):
    x, y = points()
    parts = {"lstm": nn.LSTM(3, 16, batch_first=not bad), "head": nn.Linear(16, 4)}
    model = Net(lambda n, x: n.head(n.lstm(x)[0][:, -1]), **parts)
    return program(model, data=loader(x.view(-1, 4, 3), y))


@fault("row-leak", "reshape")
def view_in_place_of_transpose(bad):
    def run(n, x):
        states = n.gru(x)[1]
        return n.head((states if bad else states.transpose(0, 1)).reshape(len(x), -1))

    x, y = points()
    parts = {"gru": nn.GRU(3, 8, batch_first=True, bidirectional=True), "head": nn.Linear(16, 4)}
    return program(Net(run, **parts), data=loader(x.view(-1, 4, 3), y))


@fault("scrambled-axes", "permute", "4, 5, 3]")
def channels_moved_by_a_reshape(bad):
    def run(n, x):
        x = x.reshape(-1, 3, 4, 5) if bad else x.permute(0, 3, 1, 2)
        return n.head(n.conv(x).relu().flatten(1))

    x = torch.randn(384, 4, 5, 3)
    model = Net(run, conv=nn.Conv2d(3, 8, 3), head=nn.Linear(48, 4))
    return program(model, data=loader(x, x[:, :, 0, 0].argmax(1)))


@fault("scrambled-axes", "heads")
def heads_split_by_a_reshape(bad):
    def run(n, x):
        hidden = n.body(x)
        heads = hidden.view(-1, 2, 4, 8) if bad else hidden.view(-1, 4, 2, 8).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
        return n.head(mixed.flatten(1).relu())

    x, y = points()
    model = Net(run, body=nn.Linear(3, 16), head=nn.Linear(64, 4))
    return program(model, data=loader(x.view(-1, 4, 3), y))


@fault("row-leak", "`dim`")
def normalising_over_the_batch(bad):
    def run(n, x):
        hidden = n.body(x).relu()
        return n.head(hidden - hidden.mean(0 if bad else 1, keepdim=True))

    return program(two_layers(run))


@fault("row-place", "'add'", "positional encoding")
def positions_along_the_batch(bad):
    def run(n, x):
        positions = n.positions[: len(x)] if bad else n.positions[: x.size(1), 0]
        return n.head((n.body(x) + positions).relu().flatten(1))

    x, y = points()
    parts = {"body": nn.Linear(3, 8), "head": nn.Linear(32, 4)}
    model = Net(run, positions=nn.Parameter(0.1 * torch.randn(64, 1, 8)), **parts)
    return program(model, data=loader(x.view(-1, 4, 3), y))


@fault("future-leak", "causal mask")
def no_causal_mask(bad):
    model = language_model(lambda square: None) if bad else language_model()
    return program(model, next_token, loader(tokens()))


@fault("future-leak", "future")
def mask_off_by_one(bad):
    return program(language_model(lambda s: s.triu(1 + bad)), next_token, loader(tokens()))


@fault("future-leak", "convolution")
def centred_convolution_for_forecasting(bad):
    series = (torch.arange(16) * 0.4 + 6 * torch.rand(128, 1)).sin()[..., None]

    def run(n, x):
        return n.head(n.conv(F.pad(x.mT, (1, 1) if bad else (2, 0))).relu().mT)

    model = Net(run, conv=nn.Conv1d(1, 8, 3), head=nn.Linear(8, 1))
    data = loader(series[:, :-1], series[:, 1:])
    return program(model, lambda m, b: F.mse_loss(m(b[0]), b[1]), data)


@fault("label-shift", "not shifted")
def labels_not_shifted(bad):
    ids = tokens()
    data = loader(ids[:, :-1], ids[:, :-1] if bad else ids[:, 1:])
    return program(language_model(), lambda m, b: F.cross_entropy(m(b[0]).mT, b[1]), data)


@fault("label-shift", "shifted twice")
def labels_shifted_twice(bad):
    def loss(model, batch):
        logits = model(batch[0])[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), batch[1][:, 1:].flatten())

    ids = tokens()
    data = loader(ids[:, :-1], ids[:, 1:] if bad else ids[:, :-1])
    return program(language_model(), loss, data)


@fault("label-shift", "wrong way")
def labels_shifted_backwards(bad):
    sides = tokens()[:, :-1], tokens()[:, 1:]
    data = loader(*sides[:: -1 if bad else 1])
    return program(language_model(), lambda m, b: F.cross_entropy(m(b[0]).mT, b[1]), data, steps=20)


@fault("label-shift", "not masked")
def masked_model_that_sees_the_answer(bad):
    def loss(model, batch):
        hidden = torch.rand_like(batch[0], dtype=torch.float) < 0.3
        logits = model(batch[0] if bad else batch[0].masked_fill(hidden, 1))
        return F.cross_entropy(logits.mT, batch[0].masked_fill(~hidden, -100))

    return program(language_model(lambda square: None), loss, loader(tokens()))


@fault("target-leak", "feature 5")
def label_among_the_features(bad):
    x, y = points()
    x[:, 5] = y if bad else x[:, 5]
    return program(data=loader(x, y))


@fault("target-leak", "feature 11")
def rescaled_target_among_the_features(bad):
    x, y = values()
    x[:, 11] = 0.3 * y + 1 if bad else x[:, 11]
    return program(mlp(outputs=1), squared_error, loader(x, y))


@fault("target-leak", "batch[1]")
def label_given_to_the_model(bad):
    def loss(model, batch):
        group = batch[1] if bad else (batch[0][:, 0] > 0).long()
        return F.cross_entropy(model(batch[0], group), batch[1])

    embed = nn.Embedding(4, 32)
    return program(two_layers(lambda n, x, g: n.head((n.body(x) + n.g(g)).relu()), g=embed), loss)


@fault("padding-leak", "mask")
def mean_over_padding(bad):
    def run(n, ids):
        kept = torch.ones_like(ids) if bad else ids != 0
        return n.rest((n.embed(ids) * kept[..., None]).sum(1) / kept.sum(1, keepdim=True))

    ids = padded()
    model = Net(run, embed=nn.Embedding(VOCABULARY, 12), rest=mlp())
    return program(model, data=loader(ids, ids[:, 0] % 4))


@fault("padding-leak", "true length")
def last_state_after_padding(bad):
    def run(n, ids):
        states = n.gru(n.embed(ids))[0]
        return n.head(states[:, -1] if bad else states[range(len(ids)), (ids != 0).sum(1) - 1])

    ids = padded()
    parts = {"gru": nn.GRU(8, 8, batch_first=True), "head": nn.Linear(8, 4)}
    model = Net(run, embed=nn.Embedding(VOCABULARY, 8), **parts)
    return program(model, data=loader(ids, ids[:, 0] % 4), steps=20)


def tagger(ignored):
    """Class 0 is real, and pads the tags too. With no `ignored`, the tokens mask the padding."""

    def loss(model, batch):
        tags = batch[1].masked_fill(batch[0] == 0, -100) if ignored is None else batch[1]
        return F.cross_entropy(
            model(batch[0]).mT, tags, ignore_index=-100 if ignored is None else ignored
        )

    ids = padded()
    return program(nn.Sequential(nn.Embedding(VOCABULARY, 12), mlp()), loss, loader(ids, ids % 4))


@fault("padding-in-loss", "counts padding")
def padding_counted_as_a_real_tag(bad):
    return tagger(-100 if bad else None)


@fault("padding-in-loss", "ignore_index=0", "never learned")
def real_tag_ignored_with_the_padding(bad):
    return tagger(0 if bad else None)


@fault("padding-in-loss", "padding value 0")
def padding_counted(bad):
    def loss(model, batch):
        logits, ignored = model(batch[0][:, :-1]), -100 if bad else 0
        return F.cross_entropy(logits.mT, batch[0][:, 1:], ignore_index=ignored)

    return program(language_model(), loss, loader(padded()))


# Training and evaluation disagree


@fault("random-evaluation", "Dropout", "faulty_programs.py:")
def functional_dropout(bad):
    return program(
        two_layers(lambda n, x: n.head(F.dropout(n.body(x).relu(), 0.3, bad or n.training)))
    )


@fault("random-evaluation", "noise")
def noise_in_evaluation(bad):
    def run(n, x):
        return n.head(n.body(x + 0.1 * torch.randn_like(x) if bad or n.training else x).relu())

    return program(two_layers(run))


@fault("training-mode", "model.eval()")
def left_in_evaluation_mode(bad):
    def loss(model, batch):
        return cross_entropy(model.eval() if bad else model, batch)

    return program(nn.Sequential(nn.BatchNorm1d(12), mlp()), loss)


@fault("training-mode", "momentum")
def momentum_of_another_library(bad):
    return program(nn.Sequential(nn.BatchNorm1d(12, momentum=0.99 if bad else 0.01), mlp()))


@fault("split-overlap", "overlap")
def rows_in_both_splits(bad):
    x, y = points(500)
    start = 350 if bad else 384
    return program(data=loader(x[:384], y[:384]), held_out=loader(x[start:], y[start:]))


@fault("split-overlap", "oversampling")
def oversampled_before_the_split(bad):
    x, y = points(500)
    repeated = torch.arange(384) % 200
    start = 150 if bad else 200
    return program(data=loader(x[repeated], y[repeated]), held_out=loader(x[start:], y[start:]))


@fault("term-without-gradient", "threshold")
def thresholded_dice_term(bad):
    def loss(model, batch):
        logits, wanted = model(batch[0])[:, 0], (batch[1] > 1).float()
        found = (logits > 0).float() if bad else logits.sigmoid()
        dice = (2 * (found * wanted).sum() + 1) / (found.sum() + wanted.sum() + 1)
        return F.binary_cross_entropy_with_logits(logits, wanted) + 1 - dice

    return program(mlp(outputs=1), loss)


@fault("split-mismatch", "normalisation")
def evaluation_not_normalised(bad):
    x, y = points(128, seed=1)
    return program(held_out=loader(0.25 * x + 0.5 if bad else x, y))


@fault("split-mismatch", "number their classes")
def classes_numbered_differently(bad):
    x, y = points(128, seed=1)
    return program(held_out=loader(x, (y + bad) % 4))


@fault("split-mismatch", "not aligned")
def training_labels_offset_by_a_row(bad):
    x, y = points()
    return program(data=loader(x, y.roll(int(bad))), held_out=loader(*points(256, seed=1)))


@fault("training-mode", "self.training")
def normalised_only_in_training(bad):
    x, y = points()
    model = Net(lambda n, x: n.rest(x / 4 if n.training or not bad else x), rest=mlp())
    return program(model, data=loader(4 * x, y))


# A bad start


@fault("input-scale", "255")
def raw_pixels(bad):
    pixels = torch.randint(0, 256, (128, 1, 6, 6)).float()
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))
    labels = (pixels.mean((1, 2, 3)) > 127).long()
    return program(model, data=loader(pixels if bad else pixels / 255, labels))


@fault("input-scale", "Feature 2")
def one_huge_feature(bad):
    x, y = points()
    x[:, 2] *= 5e4 if bad else 5
    return program(data=loader(x, y))


@fault("input-scale", "twice")
def divided_twice(bad):
    x, y = points()
    return program(data=loader(x.sigmoid() / (255 if bad else 1), y))


@fault("first-loss", "chance")
def large_initialisation(bad):
    return program(initialised(mlp(), lambda w: nn.init.normal_(w, 0, 1 if bad else 0.2)))


@fault("high-rate", "too high")
def adam_at_a_huge_rate(bad):
    return program(optimizer=adam(3.0 if bad else 0.03))


@fault("high-rate", "not finite")
def sgd_that_diverges(bad):
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 2.0 if bad else 0.05)

    return program(mlp(outputs=1), squared_error, loader(*values()), optimizer=optimizer)


@fault("high-rate", "uphill")
def gradient_ascent(bad):
    return program(optimizer=adam(1e-2, maximize=bad))


@fault("low-rate", "too low")
def tiny_rate(bad):
    return program(optimizer=adam(1e-7 if bad else 2e-5))


@fault("low-rate", "apply()")
def rule_that_never_applies(bad):
    return program(update=lambda update: (update.backward(), bad or update.apply()))


@fault("low-rate", "rounding")
def weights_in_bfloat16(bad):
    model = mlp().bfloat16().to(torch.bfloat16 if bad else torch.float32)
    return program(model, optimizer=adam(3e-5), precision="bfloat16")


@fault("schedule", "every step")
def scheduler_in_epochs(bad):
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 3 if bad else 300)

    return program(scheduler=scheduler, steps=1000)


@fault("schedule", "warm-up takes 4000")
def warm_up_longer_than_the_run(bad):
    return program(schedule=glassrun.Schedule("cosine", warmup=4000 if bad else 6))


@fault("weight-decay", "too strong")
def huge_weight_decay(bad):
    return program(optimizer=adam(3e-3, weight_decay=50 if bad else 0.1))


@fault("target-scale", "Standardise")
def prices_as_targets(bad):
    x, y = values()
    return program(mlp(outputs=1), squared_error, loader(x, y * 1e5 + 3e5 if bad else y * 30 + 100))


@fault("ignored-input", "ignores its input")
def input_overwritten(bad):
    def run(n, x):
        return n.head(n.body(torch.ones_like(x) if bad else x).relu())

    return program(two_layers(run))


@fault("linear-network", "nonlinearity")
def no_activation(bad):
    return program(mlp(activation=nn.Identity if bad else nn.GELU))


@fault("heavy-dropout", "p=0.1")
def dropout_as_keep_probability(bad):
    return program(nn.Sequential(nn.Dropout(0.9 if bad else 0.1), mlp()))


@fault("cannot-fit", "overfit")
def logits_held_near_zero(bad):
    most = 0.02 if bad else 20
    return program(two_layers(lambda n, x: n.head(n.body(x).relu()).clamp(-most, most)))


# Data


@fault("sorted-data", "shuffle")
def sorted_by_class(bad):
    x, y = points()
    return program(data=loader(x[y.argsort()], y.sort().values, shuffle=not bad))


@fault("sorted-data", "shuffle")
def sorted_by_target(bad):
    x, y = values()
    reader = glassrun.InputReader(
        {"x": x[y.argsort()], "y": y.sort().values[:, None]}, batch_size=32, shuffle=not bad
    )
    return program(mlp(outputs=1), glassrun.supervised(F.mse_loss), reader)


@fault("constant-labels", "constant")
def labels_cast_to_zero(bad):
    x = points()[0]
    share = x[:, :3].sum(1).sigmoid()
    return program(data=loader(x, share.long() if bad else share.round().long()))


class Examples(Dataset):
    def __init__(self, get):
        self.x, self.y = points()
        self.get = get

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.get(self, index)


@fault("identical-rows", "index")
def dataset_that_ignores_its_index(bad):
    examples = Examples(lambda own, index: (own.x[0 if bad else index], own.y[index]))
    return program(data=DataLoader(examples, batch_size=32, shuffle=True))


@fault("identical-rows", "same batch")
def stream_that_starts_anew(bad):
    batches = list(loader(*points()))
    return program(data=(batches[0 if bad else n % len(batches)] for n in itertools.count()))


@fault("misaligned-labels", "separately")
def shuffled_separately(bad):
    class Batches:
        def __iter__(self):
            x, y = points()
            order = torch.randperm(len(x))
            labels = y[torch.randperm(len(x)) if bad else order]
            return zip(x[order].split(32), labels.split(32), strict=True)

    return program(data=Batches())


@fault("repeated-randomness", "augmentation")
def augmentation_with_a_fixed_seed(bad):
    def jitter(batch, context):
        generator = torch.Generator().manual_seed(0) if bad else context.generator
        noise = torch.randn(batch["x"].shape, generator=generator).to(batch["x"])
        return batch | {"x": batch["x"] + 0.1 * noise}

    x, y = points()
    reader = glassrun.InputReader({"x": x, "y": y}, batch_size=32, transform=jitter)
    return program(loss=glassrun.supervised(F.cross_entropy), data=reader)


@fault("repeated-randomness", "dropout mask")
def seed_set_in_the_loss(bad):
    def loss(model, batch):
        if bad:
            torch.manual_seed(0)
        return cross_entropy(model, batch)

    return program(nn.Sequential(nn.Dropout(0.2), mlp()), loss)


# glassrun's own promises


@fault("unrepeatable-step", "generator")
def generator_without_a_seed(bad):
    def loss(model, batch):
        draw = np.random.default_rng(os.getpid() + time.time_ns()) if bad else np.random
        noise = torch.tensor(draw.normal(0, 0.1, batch[0].shape)).to(batch[0])
        return cross_entropy(model, (batch[0] + noise, batch[1]))

    return program(loss=loss)


@fault("unrepeatable-step", "counter")
def counter_in_a_closure(bad):
    calls = 0

    def loss(model, batch):
        nonlocal calls
        calls += 1
        return cross_entropy(model, batch) * min(1, (calls if bad else glassrun.step_number()) / 20)

    return program(loss=loss)


@fault("split-batch", "sum")
def summed_loss_in_micro_batches(bad):
    reduction = "sum" if bad else "mean"
    return program(
        loss=lambda m, b: F.cross_entropy(m(b[0]), b[1], reduction=reduction), microbatches=4
    )


@fault("split-batch", "Mean(total, count)")
def token_mean_in_micro_batches(bad):
    def loss(model, batch):
        target = batch[0][:, 1:]
        total = F.cross_entropy(model(batch[0][:, :-1]).mT, target, ignore_index=0, reduction="sum")
        count = (target != 0).sum()
        return total / count if bad else glassrun.Mean(total, count)

    return program(language_model(), loss, loader(padded()), microbatches=8, steps=20)
