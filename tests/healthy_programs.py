"""Sound training programs that look a little like faulty ones."""

import copy
import dataclasses

import torch
from faulty_programs import (
    VOCABULARY,
    Net,
    adam,
    cross_entropy,
    language_model,
    loader,
    mlp,
    next_token,
    padded,
    points,
    program,
    squared_error,
    tokens,
    two_layers,
    values,
)
from torch import nn
from torch.nn import functional as F

import glassrun

HEALTHY = {}


def healthy(build):
    HEALTHY[build.__name__] = build
    return build


@healthy
def convolutions_with_batch_norm_and_dropout():
    x, y = points()
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout2d(0.2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.5), nn.Linear(96, 4))
    return program(model, data=loader(x.view(-1, 1, 3, 4), y))


@healthy
def batch_norm_without_which_the_signal_would_fade():
    widths = [12, *[32] * 5]
    layers = [nn.Linear(before, 32, bias=False) for before in widths]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.01)
    blocks = [nn.Sequential(layer, nn.BatchNorm1d(32), nn.ReLU()) for layer in layers]
    return program(nn.Sequential(*blocks, nn.Linear(32, 4)))


@healthy
def raw_pixels_into_a_convolution_with_batch_norm():
    x, y = points()
    layers = nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(96, 4))
    return program(model, data=loader(x.sigmoid().view(-1, 1, 3, 4) * 255, y))


@healthy
def series_cut_into_as_many_patches_as_it_has_channels():
    x, y = points()
    model = Net(lambda n, x: n.rest(n.embed(x.view(-1, 2, 6)).relu().flatten(1)), rest=mlp())
    model.embed = nn.Linear(6, 6)
    return program(model, data=loader(x.view(-1, 6, 2), y))


@healthy
def embedding_for_missing_values_that_never_come():
    def run(n, x):
        return n.rest(torch.where(x.isnan(), n.missing, x.nan_to_num()))

    return program(Net(run, missing=nn.Parameter(torch.zeros(1, 12)), rest=mlp()))


@healthy
def frozen_backbone():
    backbone = nn.Sequential(mlp(outputs=16), nn.BatchNorm1d(16)).requires_grad_(False).eval()
    return program(nn.Sequential(backbone, nn.Linear(16, 4)))


@healthy
def adapter_that_starts_at_zero():
    up = nn.Linear(2, 4, bias=False)
    nn.init.zeros_(up.weight)
    parts = {"base": nn.Linear(12, 4).requires_grad_(False), "down": nn.Linear(12, 2), "up": up}
    return program(Net(lambda n, x: n.base(x) + n.up(n.down(x)), **parts))


@healthy
def tied_weights():
    model = language_model()
    model.head.weight = model.embed.weight
    return program(model, next_token, loader(tokens()), steps=30)


@healthy
def linear_regression_on_one_feature():
    x = torch.linspace(0, 10, 40)[:, None]
    optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.01)  # noqa: E731
    return program(nn.Linear(1, 1), squared_error, [(x, 2 * x[:, 0] + 1)], optimizer=optimizer)


@healthy
def regression_on_tiny_targets():
    x, y = values()
    return program(mlp(outputs=1), squared_error, loader(x, y / 1000))


@healthy
def exclusive_or():
    x = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    data = [(x, torch.tensor([0, 1, 1, 0]))]
    return program(mlp(inputs=2, outputs=2), data=data)


@healthy
def rare_class_with_focal_loss():
    x, y = values()

    def loss(model, batch):
        logs = model(batch[0]).log_softmax(1)
        return F.nll_loss((1 - logs.exp()) ** 2 * logs, batch[1])

    return program(mlp(outputs=2), loss, loader(x, (y > 3.5).long()))


@healthy
def variational_autoencoder():
    def run(n, x):
        mean, log_variance = n.encode(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return n.decode(code), (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2

    def loss(model, batch):
        output, divergence = model(batch[0])
        return F.mse_loss(output, batch[0]) + min(1, glassrun.step_number() / 50) * divergence

    return program(Net(run, encode=mlp(), decode=mlp(inputs=2, outputs=12)), loss)


@healthy
def diffusion():
    def loss(model, batch):
        noise, level = torch.randn_like(batch[0]), torch.rand_like(batch[0][:, :1])
        return F.mse_loss(model(torch.cat([batch[0] + level * noise, level], 1)), noise)

    return program(mlp(inputs=13, outputs=12), loss)


@healthy
def contrastive_pairs():
    def loss(model, batch):
        left, right = (
            F.normalize(model(batch[0] + 0.1 * torch.randn_like(batch[0]))) for _ in "ab"
        )
        return F.cross_entropy(left @ right.T / 0.07, torch.arange(len(left), device=left.device))

    return program(mlp(outputs=16), loss)


@healthy
def mixup():
    def loss(model, batch):
        order = torch.randperm(len(batch[0]))
        logits = model(0.7 * batch[0] + 0.3 * batch[0][order])
        return 0.7 * F.cross_entropy(logits, batch[1]) + 0.3 * F.cross_entropy(
            logits, batch[1][order]
        )

    return program(loss=loss)


@healthy
def mixture_of_experts():
    def run(n, x):
        share, chosen = n.gate(x).softmax(1).max(1)
        output = x.new_zeros(len(x), 4)
        for number, expert in enumerate(n.experts):
            if (rows := chosen == number).any():
                output[rows] = share[rows, None] * expert(x[rows])
        return output

    gate = nn.Linear(12, 4)
    gate.bias.data[3] = -9
    return program(Net(run, gate=gate, experts=nn.ModuleList(mlp() for _ in range(4))))


@healthy
def adversaries():
    def forged(model, batch):
        return model["forger"](torch.randn_like(batch[0]))

    def critic_loss(model, batch):
        real, fake = model["critic"](batch[0]), model["critic"](forged(model, batch).detach())
        return F.softplus(-real).mean() + F.softplus(fake).mean()

    def forger_loss(model, batch):
        return F.softplus(-model["critic"](forged(model, batch))).mean()

    def update(update):
        update.backward(critic_loss, "critic")
        update.apply("critic")
        if update.number % 5 == 0:
            update.backward(forger_loss, "forger")
            update.apply("forger")

    model = nn.ModuleDict({"forger": mlp(outputs=12), "critic": mlp(outputs=1)})
    optimizers = lambda model: {name: adam(1e-3)(part) for name, part in model.items()}  # noqa: E731
    return program(model, critic_loss, update=update, optimizer=optimizers)


@healthy
def teacher_that_follows_by_average():
    def loss(model, batch):
        with torch.no_grad():
            wanted = model["teacher"](batch[0])
        return cross_entropy(model["student"], batch) + F.mse_loss(
            model["student"](batch[0]), wanted
        )

    def update(update):
        update.backward()
        update.apply()
        for new, old in zip(*(part.parameters() for part in update.model.values()), strict=True):
            old.data.lerp_(new.data, 0.1)

    student = mlp()
    model = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student)})
    return program(model, loss, update=update)


@healthy
def time_first_language_model():
    parts = {"embed": nn.Embedding(VOCABULARY, 8), "lstm": nn.LSTM(8, 8)}
    model = Net(
        lambda n, ids: n.head(n.lstm(n.embed(ids))[0]), head=nn.Linear(8, VOCABULARY), **parts
    )
    data = [(part.T[:-1], part.T[1:]) for part in tokens().split(16)]
    return program(model, lambda m, b: F.cross_entropy(m(b[0]).flatten(0, 1), b[1].flatten()), data)


@healthy
def packed_sequences():
    def run(n, ids):
        lengths = (ids != 0).sum(1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(n.embed(ids), lengths, True, False)
        return n.head(n.lstm(packed)[1][0].transpose(0, 1).flatten(1))

    ids, lstm = padded(), nn.LSTM(8, 8, bidirectional=True)
    model = Net(run, embed=nn.Embedding(VOCABULARY, 8), lstm=lstm, head=nn.Linear(16, 4))
    return program(model, data=loader(ids, ids[:, 0] % 4), steps=20)


@healthy
def sequence_autoencoder():
    def run(n, ids):
        code = n.encode(n.embed(ids))[0][:, -1:].expand(-1, ids.size(1), -1)
        return n.head(n.decode(code)[0])

    parts = {name: nn.LSTM(8, 8, batch_first=True) for name in ("encode", "decode")}
    model = Net(run, embed=nn.Embedding(VOCABULARY, 8), head=nn.Linear(8, VOCABULARY), **parts)
    return program(model, lambda m, b: F.cross_entropy(m(b[0]).mT, b[0]), loader(tokens()))


@healthy
def forecast_of_a_smooth_series():
    windows = (torch.arange(400) * 0.03).sin().unfold(0, 13, 1)
    return program(mlp(outputs=1), squared_error, loader(windows[:, :-1], windows[:, -1]))


@healthy
def forecast_of_a_series_that_drifts():
    walk = torch.randn(600).cumsum(0)
    windows = ((walk - walk.mean()) / walk.std()).unfold(0, 13, 1)
    held_out = loader(windows[493:, :-1], windows[493:, -1], shuffle=False)
    data = loader(windows[:480, :-1], windows[:480, -1])
    return program(mlp(outputs=1), squared_error, data, held_out)


@healthy
def graph_convolution():
    x, y = points(40)
    links = (torch.cdist(x, x) < 4).float()
    model = two_layers(lambda n, x, links: n.head(links @ n.body(x).relu()))
    data = [(x, links / links.sum(1, keepdim=True), y)]
    return program(model, lambda m, b: F.cross_entropy(m(b[0], b[1]), b[2]), data)


@healthy
def graph_attention():
    def run(n, x, links):
        nodes = n.body(x).relu()
        scores = (nodes @ nodes.T / 32).masked_fill(~links, -1e9)
        return n.head(scores.softmax(-1) @ nodes)

    x, y = points(40)
    data = [(x, torch.cdist(x, x) < 4, y)]
    return program(two_layers(run), lambda m, b: F.cross_entropy(m(b[0], b[1]), b[2]), data)


@healthy
def matrix_factorisation():
    users, items = torch.randint(0, 20, (2, 256))
    parts = {name: nn.Embedding(20, 4, sparse=True) for name in ("user", "item")}
    return program(
        Net(lambda n, users, items: (n.user(users) * n.item(items)).sum(1), **parts),
        lambda model, batch: F.mse_loss(model(*batch[:2]), batch[2]),
        loader(users, items, (users % 5 + items % 2).float()),
        optimizer=lambda model: torch.optim.SparseAdam(model.parameters(), 0.02),
    )


@healthy
def physics_with_lbfgs():
    def loss(model, batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - x.cos()).square().mean()

    model, data = mlp(inputs=1, outputs=1, activation=nn.Tanh), [(torch.rand(32, 1),)]
    model[2].bias = None
    optimizer = lambda model: torch.optim.LBFGS(model.parameters(), 0.3, max_iter=3)  # noqa: E731
    return program(model, loss, data, optimizer=optimizer, steps=10)


@healthy
def nested_batches_and_lazy_layers():
    @dataclasses.dataclass
    class Batch:
        inputs: dict
        labels: torch.Tensor
        names: list

    data = [Batch({"parts": x.split(6, 1)}, y, ["a"] * len(y)) for x, y in loader(*points())]
    return program(
        nn.Sequential(nn.LazyLinear(16), nn.ReLU(), nn.Linear(16, 4)),
        lambda m, b: F.cross_entropy(m(torch.cat(b.inputs["parts"], 1)), b.labels),
        data,
    )


@healthy
def long_warm_up_and_sorted_evaluation():
    x, y = points(600, seed=1)
    held_out = loader(x[y.argsort()], y.sort().values, shuffle=False)
    schedule = glassrun.Schedule("cosine", warmup=4000)
    return program(held_out=held_out, optimizer=adam(5e-5), schedule=schedule, steps=50_000)


@healthy
def hugging_face_decoder():
    import transformers

    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_layer=1, n_embd=16, n_head=2)
    ids = padded()
    columns = {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.where(ids != 0, -100),
    }
    reader = glassrun.InputReader(columns, batch_size=16)
    return program(transformers.GPT2LMHeadModel(config), lambda m, b: m(**b), reader, steps=20)


@healthy
def hugging_face_encoder_with_an_unused_pooler():
    import transformers

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertModel(
        transformers.BertConfig(vocab_size=VOCABULARY, intermediate_size=32, **shape)
    )
    model = Net(
        lambda n, ids: n.head(n.bert(ids, ids != 0)[0][:, 0]), bert=bert, head=nn.Linear(16, 4)
    )
    ids = padded()
    return program(model, data=loader(ids, ids[:, 0] % 4), optimizer=adam(2e-5), steps=20)


@healthy
def hugging_face_encoder_and_decoder():
    import transformers

    shape = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **shape)
    model = transformers.T5ForConditionalGeneration(config)
    return program(model, lambda m, b: m(b[0], labels=b[0].clone()), loader(tokens()), steps=20)
