import functools
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch import nn
from torch.nn import functional

from glassrun import Evaluator, InputReader, supervised
from glassrun._core.metrics import computed, merged

NAMES = ["auc", "average_precision", "f1", "f1_micro"]


def score(criterion, outputs, targets, batch_size, names=NAMES):
    reader = InputReader({"x": outputs, "y": targets}, batch_size=batch_size)
    results = Evaluator(supervised(criterion, metrics=names), reader).run(nn.Identity())
    return [results[name] for name in names]


def tied(*shape):
    return np.random.default_rng(0).normal(size=shape).round(1).astype("float32")


@pytest.mark.parametrize("batch_size", [1, 7, 200])
@pytest.mark.parametrize("classes", [2, 4])
def test_ranks_and_f1_of_classes_equal_scikit_learns(classes, batch_size):
    logits = tied(120, classes)
    true = (logits + np.random.default_rng(1).normal(size=logits.shape)).argmax(1)
    chances = torch.tensor(logits).double().log_softmax(1).numpy()
    if classes == 2:
        truth, chances = true, np.diff(logits.astype(float))[:, 0]
    else:
        truth = np.eye(classes)[true]
    expected = [
        reference.roc_auc_score(truth, chances),
        reference.average_precision_score(truth, chances),
        reference.f1_score(true, logits.argmax(1), average="binary" if classes == 2 else "macro"),
        reference.f1_score(true, logits.argmax(1), average="micro"),
    ]
    assert score(functional.cross_entropy, logits, true, batch_size) == pytest.approx(expected)


@pytest.mark.parametrize("batch_size", [1, 7, 200])
def test_ranks_and_f1_of_several_labels_equal_scikit_learns(batch_size):
    logits = tied(120, 3)
    true = (logits + np.random.default_rng(1).normal(size=logits.shape) > 0.5).astype("float32")
    expected = [
        reference.roc_auc_score(true, logits),
        reference.average_precision_score(true, logits),
        *(reference.f1_score(true, logits > 0, average=how) for how in ("macro", "micro")),
    ]
    assert score(nn.BCEWithLogitsLoss(), logits, true, batch_size) == pytest.approx(expected)


def test_auc_of_one_class_is_not_a_number():
    assert np.isnan(score(functional.cross_entropy, tied(5, 2), np.ones(5, int), 2, ["auc"]))


@pytest.mark.parametrize("batch_size", [1, 7, 200])
def test_rmse_takes_its_root_once(batch_size):
    outputs, true = tied(120), tied(240)[120:]
    expected = reference.root_mean_squared_error(true, outputs)
    assert score(functional.mse_loss, outputs, true, batch_size, ["rmse"]) == [
        pytest.approx(expected)
    ]


def test_the_parts_of_several_processes_merge_to_the_whole():
    loss = supervised(functional.cross_entropy, metrics=[*NAMES, "confusion"])
    logits, true, model = torch.tensor(tied(60, 3)), torch.arange(60) % 3, nn.Identity().eval()

    def part(rows):
        found = loss(model, (logits[rows], true[rows]))
        return pickle.loads(pickle.dumps({k: v for k, v in found.items() if k != "loss"}))

    parts = merged(part(slice(0, 1)), part(slice(1, 60)))
    assert computed(parts) == pytest.approx(computed(part(slice(0, 60))))


def test_the_confusion_of_10_000_classes_is_small():
    loss = supervised(functional.cross_entropy, metrics=["confusion"])
    true = torch.arange(0, 10_000, 100)
    tracemalloc.start()
    try:
        batch = (functional.one_hot(true, 10_000).float(), true)
        confusion = loss(nn.Identity().eval(), batch)["confusion"]
        results, picture = confusion.merge(confusion).compute(), confusion.picture()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (results["recall/100"], results["recall/101"], picture.shape) == (1, 0, (800, 800, 3))
    assert peak < 100e6


@pytest.mark.parametrize(
    "criterion",
    [
        lambda weights: nn.CrossEntropyLoss(weights),
        lambda weights: functools.partial(functional.cross_entropy, weight=weights),
        lambda weights: nn.BCEWithLogitsLoss(pos_weight=weights),
    ],
)
def test_class_weights_follow_the_batch_and_training_reads_no_value(criterion):
    """A tensor on the meta device has no values, so reading one fails as mixing devices does."""
    criterion = criterion(torch.tensor([1.0, 9]))
    targets = torch.zeros(4, 2) if "BCE" in repr(criterion) else torch.zeros(4, dtype=torch.long)
    loss = supervised(criterion, metrics=["accuracy", "confusion", *NAMES])
    found = loss(nn.Identity(), (torch.zeros(4, 2, device="meta"), targets.to("meta")))
    assert found.keys() == {"loss", "accuracy"}
    held = getattr(criterion, "keywords", None) or dict(criterion.named_buffers())
    assert [one.device.type for one in held.values()] == ["meta"]
