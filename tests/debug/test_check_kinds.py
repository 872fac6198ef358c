"""Many forms of one fault, and the sound programs nearest to it, each under that one check."""

import numpy as np
import pytest
import torch
from faulty_programs import VOCABULARY, Net, found_by, loader, mlp, padded, points, program, values
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from glassrun._checks import watchers
from glassrun._checks.graph import LAYERS, Graph


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


# Padding


def recurrent(kind):
    def run(n, x, real):
        if real is None:
            return n.layer(x)[0]
        packed = n.layer(pack_padded_sequence(x, real.sum(1), True, False))[0]
        return pad_packed_sequence(packed, True, total_length=x.size(1))[0]

    return run, lambda: kind(8, 4, batch_first=True, bidirectional=True)


def convolutions(n, x, real):
    for layer in n.layer:
        x = layer((x if real is None else x * real[..., None]).mT).relu().mT
    return x


def maximum(n, x, real):
    kept = x if real is None else x.masked_fill(~real[..., None], -torch.inf)
    return x + kept.amax(1, keepdim=True)


def attention(n, x, real):
    return n.layer(x, x, x, key_padding_mask=None if real is None else ~real)[0]


MIXERS = {
    "lstm": recurrent(nn.LSTM),
    "gru": recurrent(nn.GRU),
    "convolutions": (convolutions, lambda: nn.ModuleList(nn.Conv1d(8, 8, 3, 1, 1) for _ in "ab")),
    "maximum": (maximum, nn.Identity),
    "attention": (attention, lambda: nn.MultiheadAttention(8, 2, batch_first=True)),
}
LAYOUTS = [
    lambda logits, tags: (logits.mT, tags),
    lambda logits, tags: (logits.flatten(0, 1), tags.flatten()),
    lambda logits, tags: (logits.transpose(0, 1).flatten(0, 1), tags.T.flatten()),
]


@pytest.mark.parametrize(("seed", "name"), list(enumerate([*MIXERS, "lstm", "convolutions"])))
def test_padding_that_reaches_a_real_position_is_found(name, seed):
    (mix, layer), ids = MIXERS[name], padded()

    def loss(model, batch):
        tags = (batch[0] % 3).masked_fill(batch[0] == 0, -100)
        return F.cross_entropy(*LAYOUTS[seed % 3](model(batch[0]), tags))

    def leak(masks):
        torch.manual_seed(seed)
        parts = {"embed": nn.Embedding(VOCABULARY, 8, 0), "layer": layer(), "head": nn.Linear(8, 3)}
        model = Net(lambda n, x: n.head(mix(n, n.embed(x), x != 0 if masks else None)), **parts)
        return found_by("padding-leak", program(model, loss, loader(ids), seed=seed))

    assert leak(masks=False) and not leak(masks=True)


def test_the_first_of_the_padding_may_be_read_as_an_end_marker():
    def run(n, ids):
        return n.head(n.gru(n.embed(ids))[0][range(len(ids)), (ids == 0).int().argmax(1)])

    parts = {"gru": nn.GRU(8, 8, batch_first=True), "head": nn.Linear(8, 4)}
    model, ids = Net(run, embed=nn.Embedding(VOCABULARY, 8), **parts), F.pad(padded(), (0, 1))
    assert not found_by("padding-leak", program(model, data=loader(ids, ids[:, 0] % 4)))


@pytest.mark.parametrize(
    ("classes", "tags_of"),
    [
        (4, lambda ids: (ids % 3 + 1) * (ids != 0)),
        (4, lambda ids: (ids % 3 + 1) * (ids != 0) * (torch.arange(13) > 0)),
        (VOCABULARY, lambda ids: ids * (torch.rand(ids.shape) < 0.3)),
    ],
    ids=["only padding", "a start marker", "tokens that are not asked for"],
)
def test_an_ignored_value_that_is_no_class_is_sound(classes, tags_of):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).mT, batch[1], ignore_index=0)

    model, ids = nn.Sequential(nn.Embedding(VOCABULARY, 12), mlp(outputs=classes)), padded()
    assert not found_by("padding-in-loss", program(model, loss, loader(ids, tags_of(ids))))


# Reductions. Each loss takes four outputs `z`, classes `y` and values `v`.


def entropy(z, y, **options):
    return F.cross_entropy(z, y, **options)


def dice(z, y):
    found, wanted = z.softmax(1), F.one_hot(y, 4)
    return 1 - 2 * (found * wanted).sum() / (found.sum() + wanted.sum())


def focal(loss, power=2):
    return (1 - (-loss).exp()) ** power * loss


def concordance(a, b):
    spread = a.var() + b.var() + (a.mean() - b.mean()) ** 2
    return 1 - 2 * ((a - a.mean()) * (b - b.mean())).mean() / spread


def binary(z, y):
    return F.binary_cross_entropy_with_logits(z[:, 0], (y > 1).float())


SCALE = torch.zeros((), requires_grad=True)
TOO_EARLY = {
    "focal": lambda z, y, v: focal(entropy(z, y)),
    "focal by a root": lambda z, y, v: focal(entropy(z, y), 0.5),
    "focal when smoothed": lambda z, y, v: focal(entropy(z, y, label_smoothing=0.1)),
    "focal beside dice": lambda z, y, v: focal(binary(z, y)) + dice(z, y),
    "focal of each": lambda z, y, v: (z[:, 0].sigmoid() ** 2 * binary(z, y)).mean(),
    "weights": lambda z, y, v: (entropy(z, y) * (1 + y)).mean(),
    "mask": lambda z, y, v: (F.mse_loss(z[:, 0], v) * (y > 0)).sum() / (y > 0).sum(),
    "exp": lambda z, y, v: entropy(z, y).exp(),
    "power": lambda z, y, v: F.l1_loss(z[:, 0], v) ** 2,
    "clamp": lambda z, y, v: entropy(z, y).clamp(max=3),
    "margin": lambda z, y, v: (F.l1_loss(z[:, 0], v) - 0.1).relu(),
    "threshold": lambda z, y, v: (loss := entropy(z, y)) * (loss > 0.7),
    "huber": lambda z, y, v: torch.where((e := F.l1_loss(z[:, 0], v)) < 1, e * e / 2, e - 0.5),
    "square of errors": lambda z, y, v: (z[:, 0] - v).mean().square(),
    "size of errors": lambda z, y, v: (z[:, 0] - v).mean().abs(),
    "hinge": lambda z, y, v: (1 - (z[:, 0] * v.sign()).mean()).clamp(min=0),
    "triplet": lambda z, y, v: (F.mse_loss(*z.T[:2]) - F.mse_loss(*z.T[1:3]) + 1).relu(),
}
IN_TIME = {
    "focal": lambda z, y, v: focal(entropy(z, y, reduction="none")).mean(),
    "loop": lambda z, y, v: sum(focal(entropy(*row)) for row in zip(z, y, strict=True)) / len(y),
    "root": lambda z, y, v: F.mse_loss(z[:, 0], v).clamp(min=1e-8).sqrt(),
    "root as a power": lambda z, y, v: (F.mse_loss(z[:, 0], v) + 1e-8) ** 0.5,
    "decibels": lambda z, y, v: 10 * F.mse_loss(z[:, 0], v).clamp(min=1e-8).log10(),
    "squared norm": lambda z, y, v: (z[:, 0] - v).norm() ** 2,
    "dice": lambda z, y, v: dice(z, y) ** 2 + entropy(z, y),
    "log-cosh dice": lambda z, y, v: dice(z, y).cosh().log(),
    "contrastive": lambda z, y, v: entropy(z @ z.T / SCALE.exp(), torch.arange(len(y))),
    "uncertainty": lambda z, y, v: (-SCALE).exp() * entropy(z, y) + SCALE,
    "predicted variance": lambda z, y, v: (s := z[:, 1].mean()) + (-s).exp() * binary(z, y),
    "geometric mean": lambda z, y, v: (entropy(z, y) * F.mse_loss(z[:, 0], v)).sqrt(),
    "worst task": lambda z, y, v: torch.maximum(entropy(z, y), F.mse_loss(z[:, 0], v)),
    "normalised": lambda z, y, v: (loss := entropy(z, y)) / loss.detach().clamp(min=1e-8),
    "balanced": lambda z, y, v: (loss := entropy(z, y)) + (loss.detach() * z**2).mean(),
    "curriculum": lambda z, y, v: (a := entropy(z, y)) + (-a).exp().detach() * binary(z, y),
    "flooding": lambda z, y, v: (entropy(z, y) - 0.1).abs() + 0.1,
    "finite": lambda z, y, v: torch.where((loss := entropy(z, y)).isfinite(), loss, 0),
    "scale-invariant": lambda z, y, v: ((d := z[:, 0] - v) ** 2).mean() - d.mean() ** 2 / 2,
    "bias penalty": lambda z, y, v: F.mse_loss(z[:, 0], v) + (z[:, 0] - v).mean().abs(),
    "free bits": lambda z, y, v: entropy(z, y) + z.square().mean().clamp(min=0.5),
    "concordance": lambda z, y, v: concordance(z[:, 0], v),
    "above the mean": lambda z, y, v: (e := entropy(z, y, reduction="none"))[e > e.mean()].mean(),
}


def reduced_early(loss):
    data = loader(*points(), values()[1])
    return found_by("early-reduction", program(mlp(), lambda m, b: loss(m(b[0]), *b[1:]), data))


@pytest.mark.parametrize("name", TOO_EARLY)
def test_a_step_that_belongs_before_the_mean_is_found(name):
    assert reduced_early(TOO_EARLY[name])


@pytest.mark.parametrize("name", IN_TIME)
def test_a_function_of_the_whole_batch_by_design_is_sound(name):
    assert not reduced_early(IN_TIME[name])


# Places. Each is a step between two layers, on [batch, time, width].


def waves(count):
    return (torch.arange(count)[:, None] / 10 ** torch.linspace(0, 3, 8)).sin()


def carried(n, x):
    state, n.state = n.state[: len(x)], torch.cat([x.detach(), n.state])
    return x + state


BY_PLACE = {
    "waves": lambda n, x: x + waves(len(x))[:, None],
    "time first": lambda n, x: (x.transpose(0, 1) + waves(len(x))).transpose(0, 1),
    "learned from zero": lambda n, x: x + n.positions[: len(x), None],
    "in training": lambda n, x: n.norm(n.drop(x + n.training * waves(len(x))[:, None]).mT).mT,
    "in evaluation": lambda n, x: x if n.training else x + waves(len(x))[:, None],
}
BY_EXAMPLE = {
    "waves": lambda n, x: n.norm(n.drop(x + waves(x.size(1))).mT).mT,
    "noise": lambda n, x: x + torch.randn_like(x),
    "own generator": lambda n, x: x + torch.tensor(n.generator.normal(size=x.shape)).float(),
    "mixed with a partner": lambda n, x: x + 0.3 * x.flip(0) if n.training else x,
    "carried state": carried,
}


def placed(step):
    parts = {"body": nn.Linear(3, 8), "head": nn.Linear(32, 4), "state": torch.randn(32, 4, 8)}
    parts |= {
        "norm": nn.BatchNorm1d(8),
        "drop": nn.Dropout(),
        "generator": np.random.default_rng(0),
    }
    parts |= {"positions": nn.Parameter(torch.zeros(32, 8))}
    model, (x, y) = Net(lambda n, x: n.head(step(n, n.body(x)).flatten(1)), **parts), points()
    return found_by("row-place", program(model, data=loader(x.view(-1, 4, 3), y)))


@pytest.mark.parametrize("name", BY_PLACE)
def test_a_prediction_that_follows_its_place_in_the_batch_is_found(name):
    assert f"in {'training' if name == 'in training' else 'evaluation'} mode" in placed(
        BY_PLACE[name]
    )


@pytest.mark.parametrize("name", BY_EXAMPLE)
def test_chance_partners_and_state_are_not_taken_for_a_place(name):
    assert not placed(BY_EXAMPLE[name])


# Operators of other devices


def watched(function, *inputs):
    graph = Graph({}, {"x": inputs[0]}, [watchers.settings])
    with graph.recording():
        function(*inputs)
    return [node for node in graph.nodes if not node.facts["is_view"]]


@pytest.mark.parametrize("shape", [(5, 3), (5, 2, 3), (3,)])
@pytest.mark.parametrize("bias", [True, False])
def test_a_linear_layer_that_arrives_whole_is_seen_as_its_products(shape, bias):
    layer, x = nn.Linear(3, 4, bias), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    outputs = []
    with torch.inference_mode():  # As on MPS, nothing takes it apart before it is watched.
        nodes = watched(lambda x: outputs.append(layer(x)), x)
    assert [node.op for node in nodes if node.op != "clone"] == ["addmm" if bias else "mm"]
    torch.testing.assert_close(outputs[0], layer(x))


def test_the_lstm_of_mps_is_a_layer_with_its_dropout():
    layer, x = nn.LSTM(3, 4, 2), torch.randn(5, 2, 3)

    def lstm(x):
        state = [torch.zeros(2, 2, 4)] * 2
        torch.ops.aten._lstm_mps(x, state, [*layer.parameters()], True, 2, 0.9, True, False, False)

    kernels = torch.library.Library("aten", "IMPL")
    try:
        kernels.impl("_lstm_mps", lambda x, *_: tuple(x.clone() for _ in range(6)), "CPU")
        node = watched(lstm, x)[-1]
    finally:
        kernels._destroy()
    assert node.op in LAYERS and node.facts["dropped"] == 0.9 and "entry" in node.facts
