"""For each faulty program, words of its finding's advice, and that advice carried out.

A remedy changes the faulty trainer `t` in place. Most must then train exactly as the twin does.
Where the advice leaves a number or a draw open, it is marked `OPEN`, and must learn about as well.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import peft
import torch
import tuning_programs as tuning
from faulty_programs import (
    adam,
    cross_entropy,
    initialised,
    language_model,
    loader,
    points,
    tokens,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import glassrun

OPEN = False


class Remedy(NamedTuple):
    advice: str
    apply: Callable
    is_exact: bool = True


def option(name, value):
    return lambda t: setattr(t, name, value)


def loss(function):
    return option("loss", function)


def forward(run):
    return lambda t: setattr(t.model, "run", run)


def setting(path, name, value):
    return lambda t: setattr(t.model.get_submodule(path), name, value)


def last_layer_removed(t):
    del t.model[-1]


def drawn_anew(t):
    for module in t.model.modules():
        getattr(module, "reset_parameters", lambda: None)()


def columns(change):
    return lambda t: setattr(t, "data", loader(*change(*t.data.dataset.tensors)))


def held_out(change):
    def apply(t):
        data = loader(*change(t, *evaluator_of(t).data.dataset.tensors))
        t.hooks = {"eval": glassrun.every(10, glassrun.Evaluator(t.loss, data))}

    return apply


def evaluator_of(t):
    return t.hooks["eval"].hook


def unseen(t, x, y):
    is_new = ~(x[:, None] == t.data.dataset.tensors[0]).all(2).any(1)
    return x[is_new], y[is_new]


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


def without_feature(number):
    """An innocent feature takes its column, so that the model keeps the twin's shape."""
    return columns(lambda x, y: (torch.where(torch.arange(12) == number, points()[0], x), y))


def causal(t):
    t.model.run = language_model().run


def plain(n, x):
    return n.head(n.body(x).relu())


def last_layer_kept(t):
    t.model.last = nn.Linear(4, 4)
    t.model.run = lambda n, x: n.last(n.rest(x).relu())


def scale_in_the_optimizer(t):
    (scale,) = (cell.cell_contents for cell in t.loss.__closure__)
    t.optimizer = lambda model: torch.optim.Adam([*model.parameters(), scale])


def straight_through(n, x):
    hidden = 3 * n.body(x)
    return n.head(hidden + (hidden.round() - hidden).detach())


def with_relu_and_larger_weights(t):
    for number in range(0, 14, 2):
        nn.init.kaiming_normal_(t.model[number].weight)
        t.model[number + 1] = nn.ReLU()


def log_softmax_into_kl(t):
    teacher = next(one.cell_contents for one in t.loss.__closure__ if callable(one.cell_contents))
    t.loss = lambda m, b: F.kl_div(
        m(b[0]).log_softmax(1), teacher(b[0]).softmax(1), reduction="batchmean"
    )


def focal_of_each(model, batch):
    each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return ((1 - (-each).exp().detach()) ** 2 * each).mean()


def distances_with_an_epsilon(model, batch):
    outputs = model(batch[0])
    distances = ((outputs[:, None] - outputs).square().sum(2) + 1e-8).sqrt()
    return F.cross_entropy(outputs, batch[1]) + 0.01 * distances.mean()


def heads_transposed(n, x):
    heads = n.body(x).view(-1, 4, 2, 8).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
    return n.head(mixed.flatten(1).relu())


def centred_within_rows(n, x):
    hidden = n.body(x).relu()
    return n.head(hidden - hidden.mean(1, keepdim=True))


def hidden_targets(model, batch):
    hidden = torch.rand_like(batch[0], dtype=torch.float) < 0.3
    logits = model(batch[0].masked_fill(hidden, 1))
    return F.cross_entropy(logits.mT, batch[0].masked_fill(~hidden, -100))


def mean_of_real_tokens(n, ids):
    return n.rest(torch.stack([n.embed(row[row != 0]).mean(0) for row in ids]))


def packed(n, ids):
    return n.head(n.gru(pack_padded_sequence(n.embed(ids), (ids != 0).sum(1), True, False))[1][0])


def masked_tags(model, batch):
    return F.cross_entropy(model(batch[0]).mT, batch[1].masked_fill(batch[0] == 0, -100))


def masked_tokens(model, batch):
    labels = batch[0].masked_fill(batch[0] == 0, -100)
    return F.cross_entropy(model(batch[0][:, :-1]).mT, labels[:, 1:])


def soft_dice(model, batch):
    logits, wanted = model(batch[0])[:, 0], (batch[1] > 1).float()
    dice = (2 * (logits.sigmoid() * wanted).sum() + 1) / (logits.sigmoid().sum() + wanted.sum() + 1)
    return F.binary_cross_entropy_with_logits(logits, wanted) + 1 - dice


def shuffled_reader(t):
    epoch = list(itertools.islice(t.data, 12))
    x, y = (torch.cat([batch[name] for batch in epoch]) for name in "xy")
    t.data = glassrun.InputReader({"x": x, "y": y}, batch_size=32, shuffle=True)


def one_permutation(t):
    class Batches:
        def __iter__(self):
            order = torch.randperm(384)
            return zip(*(one[order].split(32) for one in points()), strict=True)

    t.data = Batches()


def jitter_without_its_seed(t):
    def jitter(batch, context):
        return batch | {"x": batch["x"] + 0.1 * torch.randn(32, 12, generator=context.generator)}

    x, y = points()
    t.data = glassrun.InputReader({"x": x, "y": y}, batch_size=32, transform=jitter)


def noise_from_numpys_own_generator(model, batch):
    noise = torch.tensor(np.random.normal(0, 0.1, batch[0].shape)).to(batch[0])
    return cross_entropy(model, (batch[0] + noise, batch[1]))


def mean_of_tokens(model, batch):
    target = batch[0][:, 1:]
    total = F.cross_entropy(model(batch[0][:, :-1]).mT, target, ignore_index=0, reduction="sum")
    return glassrun.Mean(total, (target != 0).sum())


def job_of(t):
    return t.loss.__self__


def rows(change):
    """Each example of a tuning job is made anew, from the job, its faulty features and texts."""

    def apply(t):
        job = job_of(t)
        pairs = zip(job.rows, tuning.PAIRS, strict=True)
        job.rows[:] = [change(job, row, *texts) for row, texts in pairs]

    return apply


def answer_after(prompt):
    return rows(lambda job, _, q, a: tuning.answered(prompt(job, q), job.answer(a)))


def counted_again(job, row, question, _):
    count = len(job.prompt(question))
    return tuning.answered(row["input_ids"][:count], row["input_ids"][count:])


def inverted(job, row, *_):
    pairs = zip(row["input_ids"], row["labels"], strict=True)
    return row | {"labels": [token if label == -100 else -100 for token, label in pairs]}


def positions_and_no_mask(job, row, question, answer):
    first = len(job.prompt(question) + job.answer(answer))
    positions = [*range(first), *range(len(row["labels"]) - first)]
    return {"input_ids": row["input_ids"], "labels": row["labels"], "position_ids": positions}


def trainable_token(t):
    new = job_of(t).ids("<colour>")
    config = peft.LoraConfig(target_modules="all-linear", trainable_token_indices=new)
    adapters = {k: w for k, w in t.model.state_dict().items() if "lora_" in k}
    t.model = peft.get_peft_model(t.model.unload(), config)
    t.model.load_state_dict(adapters, strict=False)


EVERYTHING = option("optimizer", lambda model: torch.optim.Adam(model.parameters()))
_REMEDIES = {
    "layers_in_a_list": (
        "Keep layers in an nn.ModuleList",
        lambda t: setattr(t.model, "blocks", nn.ModuleList(t.model.blocks)),
    ),
    "layer_made_in_forward": ("Create the layer once", last_layer_kept),
    "loss_with_a_weight_of_its_own": ("give it to the optimizer", scale_in_the_optimizer),
    "head_left_out_of_the_optimizer": ("from all of model.parameters()", EVERYTHING),
    "weight_in_two_optimizers": ("Remove the duplicates", EVERYTHING),
    "wrong_layer_frozen": (
        "Unfreeze it, and if the wrong weights were frozen, freeze the layers before it",
        lambda t: (t.model[2].requires_grad_(True), t.model[0].requires_grad_(False)),
    ),
    "detached_features": ("look for .detach()", forward(plain)),
    "skipped_layer": (
        "Connect these unused weights to the loss",
        forward(lambda n, x: n.head(n.middle(n.body(x).relu()).relu())),
    ),
    "rounding_without_straight_through": ("straight-through estimator", forward(straight_through)),
    "all_weights_zero": ("Use a random initialisation", drawn_anew, OPEN),
    "constant_initialisation": ("Use a random initialisation", drawn_anew, OPEN),
    "negative_bias": ("Look for a negative bias", lambda t: nn.init.zeros_(t.model[0].bias)),
    "saturated_tanh": ("initialised too large", lambda t: t.model[0].weight.data.mul_(0.06)),
    "deep_sigmoids": (
        "Use ReLU in place of sigmoid, with an initialisation that keeps the signal's size",
        with_relu_and_larger_weights,
        OPEN,
    ),
    "softmax_before_cross_entropy": ("remove the first and pass raw logits", last_layer_removed),
    "logits_into_nll": ("Apply log_softmax", lambda t: t.model.append(nn.LogSoftmax(1))),
    "probabilities_into_nll": (
        "Replace the softmax with log_softmax",
        setting("", "3", nn.LogSoftmax(1)),
    ),
    "softmax_over_the_batch": ("Set `dim` to the axis of the classes", setting("3", "dim", 1)),
    "softmax_of_a_single_output": ("put a sigmoid in its place", setting("", "3", nn.Sigmoid())),
    "sigmoid_before_bce_with_logits": ("Remove that activation", last_layer_removed),
    "relu_on_the_logits": ("Remove the final activation", last_layer_removed),
    "probabilities_into_kl": ("Pass log_softmax(logits)", log_softmax_into_kl),
    "broadcast_by_hand": (
        "Squeeze or reshape one side",
        loss(lambda m, b: ((m(b[0]).squeeze(1) - b[1]) ** 2).mean()),
    ),
    "broadcast_in_mse": (
        "Squeeze or reshape one side",
        loss(lambda m, b: F.mse_loss(m(b[0]).squeeze(1), b[1])),
    ),
    "dropout_after_the_last_layer": (
        "Move the dropout before the last layer",
        lambda t: t.model.insert(2, t.model.pop(3)),
    ),
    "penalty_through_item": (
        "Look for .item()",
        loss(
            lambda m, b: cross_entropy(m, b) + sum(w.square().sum() for w in m.parameters()) / 1e3
        ),
    ),
    "loss_of_the_argmax": ("an argmax", loss(cross_entropy)),
    "likelihood_without_its_minus": (
        "Add or remove a minus sign",
        lambda t: setattr(t, "loss", lambda m, b, faulty=t.loss: -faulty(m, b)),
    ),
    "focal_weight_of_the_mean": ('reduction="none", and take the mean last', loss(focal_of_each)),
    "bounded_output_for_unbounded_targets": (
        "rescale the targets",
        columns(lambda x, y: (x, (y - y.min()) / (y.max() - y.min()))),
        OPEN,
    ),
    "signs_as_binary_labels": ("Map the labels to 0 and 1", columns(lambda x, y: (x, (y + 1) / 2))),
    "class_that_is_ignored": ("Remove ignore_index", loss(cross_entropy)),
    "several_labels_into_cross_entropy": (
        "use binary_cross_entropy_with_logits",
        loss(glassrun.supervised(nn.BCEWithLogitsLoss())),
    ),
    "missing_value": ("Fill in or drop", columns(lambda x, y: (x.nan_to_num(), y))),
    "square_root_at_zero": ("add a small epsilon", loss(distances_with_an_epsilon), OPEN),
    "lstm_without_batch_first": ("set batch_first=True", setting("lstm", "batch_first", True)),
    "view_in_place_of_transpose": (
        "use transpose or permute",
        forward(lambda n, x: n.head(n.gru(x)[1].permute(1, 0, 2).flatten(1))),
    ),
    "channels_moved_by_a_reshape": (
        "Use permute or transpose",
        forward(lambda n, x: n.head(n.conv(x.permute(0, 3, 1, 2)).relu().flatten(1))),
    ),
    "heads_split_by_a_reshape": ("transpose its axes 1 and 2", forward(heads_transposed)),
    "normalising_over_the_batch": ("Check its `dim`", forward(centred_within_rows)),
    "positions_along_the_batch": (
        "Lay it along the time axis, and cut it to the sequence's length",
        forward(
            lambda n, x: n.head((n.body(x) + n.positions.transpose(0, 1)[:, :4]).relu().flatten(1))
        ),
    ),
    "no_causal_mask": ("a missing or reversed causal mask", causal),
    "mask_off_by_one": ("hide every later position", causal),
    "centred_convolution_for_forecasting": (
        "pad a convolution only on the left",
        forward(lambda n, x: n.head(n.conv(F.pad(x.mT, (2, 0))).relu().mT)),
    ),
    "labels_not_shifted": (
        "Make each target the token after its input",
        columns(lambda x, _: (x, torch.cat([x[:, 1:], tokens()[:, -1:]], 1))),
    ),
    "labels_shifted_twice": ("Shift them only once", columns(lambda x, _: (x, x))),
    "labels_shifted_backwards": (
        "Use tokens[:, :-1] as the input and tokens[:, 1:] as the target",
        columns(lambda *_: (tokens()[:, :-1], tokens()[:, 1:])),
    ),
    "masked_model_that_sees_the_answer": ("hide the targets' tokens", loss(hidden_targets)),
    "label_among_the_features": ("Drop that feature", without_feature(5)),
    "rescaled_target_among_the_features": ("Drop that feature", without_feature(11)),
    "label_given_to_the_model": (
        "Keep them out of the model",
        loss(lambda m, b: F.cross_entropy(m(b[0], (b[0][:, 0] > 0).long()), b[1])),
    ),
    "mean_over_padding": ("leave padding out of any mean", forward(mean_of_real_tokens)),
    "last_state_after_padding": ("with pack_padded_sequence", forward(packed)),
    "padding_counted_as_a_real_tag": ("masked_fill(tokens == padding, -100)", loss(masked_tags)),
    "real_tag_ignored_with_the_padding": ("leave ignore_index at -100", loss(masked_tags)),
    "padding_counted": ("before any shift, as in labels.masked_fill(", loss(masked_tokens)),
    "functional_dropout": (
        "Pass training=self.training",
        forward(lambda n, x: n.head(F.dropout(n.body(x).relu(), 0.3, training=n.training))),
    ),
    "noise_in_evaluation": (
        "draw noise only if self.training",
        forward(lambda n, x: plain(n, x + 0.1 * torch.randn_like(x) if n.training else x)),
    ),
    "left_in_evaluation_mode": ("Take that call out", loss(cross_entropy)),
    "momentum_of_another_library": ("use momentum=0.01", setting("0", "momentum", 0.01)),
    "rows_in_both_splits": ("Remove the duplicates from the evaluation data", held_out(unseen)),
    "oversampled_before_the_split": ("duplicates from the evaluation data", held_out(unseen)),
    "thresholded_dice_term": ("a threshold", loss(soft_dice)),
    "evaluation_not_normalised": (
        "Apply the same preprocessing",
        held_out(lambda _, x, y: ((x - 0.5) / 0.25, y)),
    ),
    "classes_numbered_differently": ("Use one mapping", held_out(lambda _, x, y: (x, (y - 1) % 4))),
    "training_labels_offset_by_a_row": ("offset by a row", columns(lambda x, y: (x, y.roll(-1)))),
    "normalised_only_in_training": (
        "Normalise them whatever self.training is",
        forward(lambda n, x: n.rest(x / 4)),
    ),
    "raw_pixels": ("divide pixels by 255", columns(lambda x, y: (x / 255, y))),
    "one_huge_feature": (
        "Standardise each feature",
        columns(lambda x, y: (standardised(x), y)),
        OPEN,
    ),
    "divided_twice": ("Scale them only once", columns(lambda x, y: (x * 255, y))),
    "large_initialisation": (
        "Use a smaller initialisation",
        lambda t: initialised(t.model, lambda weight: weight.data.mul_(0.2)),
    ),
    "adam_at_a_huge_rate": ("Lower it to 0.033", option("optimizer", adam(0.033)), OPEN),
    "sgd_that_diverges": (
        "Lower it to 0.067",
        option("optimizer", lambda model: torch.optim.SGD(model.parameters(), 0.067)),
        OPEN,
    ),
    "gradient_ascent": ("gradient ascent", option("optimizer", adam(1e-2))),
    "tiny_rate": ("Raise it", option("optimizer", adam(2e-5))),
    "rule_that_never_applies": (
        "that the update rule calls apply()",
        option("update", lambda update: (update.backward(), update.apply())),
    ),
    "weights_in_bfloat16": ("Keep the weights in float32", lambda t: t.model.float()),
    "scheduler_in_epochs": (
        "give its periods in steps",
        option("scheduler", lambda one: torch.optim.lr_scheduler.StepLR(one, 3 * 100)),
    ),
    "warm_up_longer_than_the_run": (
        "Shorten the warm-up",
        option("schedule", glassrun.Schedule("cosine", warmup=10)),
        OPEN,
    ),
    "huge_weight_decay": ("Lower weight_decay", option("optimizer", adam(3e-3)), OPEN),
    "prices_as_targets": (
        "Standardise the targets",
        columns(lambda x, y: (x, standardised(y))),
        OPEN,
    ),
    "input_overwritten": ("an input that is overwritten", forward(plain)),
    "no_activation": ("Put an activation function", setting("", "1", nn.GELU())),
    "dropout_as_keep_probability": ("was p=0.1 meant?", setting("0", "p", 0.1)),
    "logits_held_near_zero": ("limits the outputs", forward(plain)),
    "sorted_by_class": ("Shuffle the training data", columns(lambda x, y: (x, y))),
    "sorted_by_target": ("Shuffle the training data", shuffled_reader),
    "labels_cast_to_zero": (
        "cast or thresholded",
        columns(lambda x, _: (x, (x[:, :3].sum(1).sigmoid() > 0.5).long())),
    ),
    "dataset_that_ignores_its_index": (
        "an ignored index",
        lambda t: setattr(t.data.dataset, "get", lambda own, n: (own.x[n], own.y[n])),
    ),
    "stream_that_starts_anew": (
        "an iterator that is started anew",
        lambda t: setattr(t, "data", itertools.cycle(t.data.gi_frame.f_locals["batches"])),
    ),
    "shuffled_separately": ("Shuffle them with one permutation", one_permutation),
    "augmentation_with_a_fixed_seed": ("draw from context.generator", jitter_without_its_seed),
    "seed_set_in_the_loss": ("Seed once", loss(cross_entropy)),
    "generator_without_a_seed": ("a generator that lasts", loss(noise_from_numpys_own_generator)),
    "counter_in_a_closure": (
        "Use glassrun.step_number()",
        loss(lambda m, b: cross_entropy(m, b) * min(1, glassrun.step_number() / 20)),
    ),
    "summed_loss_in_micro_batches": ("it must be a mean over rows", loss(cross_entropy)),
    "token_mean_in_micro_batches": ("return glassrun.Mean(total, count)", loss(mean_of_tokens)),
    # Language models
    "end_token_that_doubles_as_padding": (
        "Give padding a token of its own",
        lambda t: setattr(job_of(t).tokenizer, "pad_token", "<pad>"),
    ),
    "answers_without_an_end_token": (
        "Add it to each answer",
        rows(lambda _, row, *texts: row | {k: [*v, 1 + ("mask" not in k)] for k, v in row.items()}),
    ),
    "summaries_without_an_end_token": (
        "Add it to each answer",
        rows(lambda _, row, *texts: row | {"labels": [*row["labels"], 2]}),
    ),
    "start_token_from_both_template_and_tokenizer": (
        "with add_special_tokens=False",
        rows(lambda job, _, *texts: tuning.answered([], job.ids(job.chat(*texts)))),
    ),
    "answers_that_are_truncated_away": (
        "raise the maximum length",
        answer_after(tuning.Job.prompt),
    ),
    "mask_that_counts_one_token_too_many": ("Count the prompt's tokens", rows(counted_again)),
    "mask_that_keeps_the_prompt": ("-100 for the prompt, and the tokens for the", rows(inverted)),
    "labels_that_the_model_shifts_again": (
        "each label, or its -100, must stand at its own token's place",
        rows(lambda _, row, *texts: row | {"labels": [-100, *row["labels"][:-1]]}),
    ),
    "packing_with_a_mask_that_overrules_the_positions": (
        "no attention_mask",
        rows(positions_and_no_mask),
    ),
    "packing_without_positions": (
        "Give position_ids that start again",
        rows(positions_and_no_mask),
    ),
    "micro_batches_that_each_take_their_own_mean": (
        "return glassrun.Mean(total, count)",
        lambda t: setattr(job_of(t), "takes_own_means", False),
    ),
    "new_token_under_lora": ("name them in trainable_token_indices", trainable_token),
    "chat_written_by_hand_without_a_line_break": (
        "apply_chat_template with add_generation_prompt",
        answer_after(lambda job, q: job.ids(job.chat(q, add_generation_prompt=True))),
    ),
    "prompt_joined_from_parts": (
        "the very call that will make them later",
        answer_after(lambda job, q: job.prompt(f"the {q}")),
    ),
    "prompt_without_its_start_token": (
        "the very call that will make them later",
        answer_after(tuning.Job.prompt),
    ),
}
REMEDIES = {name: Remedy(*entry) for name, entry in _REMEDIES.items()}
