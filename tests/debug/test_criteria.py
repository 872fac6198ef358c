import pytest
import torch
from torch.nn import functional

from glassrun._core.batch import Batch
from glassrun._core.program import Setup
from glassrun.debug._answers import graded, watched

SIZE = 4  # Of the batch, the sequences and the classes alike, so that no shape tells anything
LOGITS = torch.randn(SIZE, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[1, 2, 3, 0], [3, 1, -100, -100], [0, 0, 2, -100], [2, 1, 1, 3]])


def shifted(logits, labels):
    labels = functional.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return functional.cross_entropy(logits.roll(-1, 1).view(-1, SIZE), labels.view(-1))


LAYOUTS = {
    "classes in the middle": lambda x, y: functional.cross_entropy(x.transpose(1, 2), y.long()),
    "flat": lambda x, y: functional.cross_entropy(x.flatten(0, 1), y.reshape(-1)),
    "time first": lambda x, y: functional.cross_entropy(
        x.transpose(0, 1).flatten(0, 1), y.T.flatten()
    ),
    "packed": lambda x, y: functional.cross_entropy(x[y >= 0], y[y >= 0]),
    "another mark": lambda x, y: functional.nll_loss(
        x.log_softmax(2).mT, torch.where(y < 0, -1, y), ignore_index=-1
    ),
    "shifted": shifted,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_token_is_traced_to_its_row_and_position(layout):
    batch = Batch({"tags": LABELS}, SIZE, SIZE)
    _, call = watched(batch, lambda copy: LAYOUTS[layout](LOGITS, copy.data["tags"]))
    answers = graded(call, batch, Setup())
    losses = functional.cross_entropy(LOGITS.mT, LABELS, reduction="none")
    losses[:, 0] *= layout != "shifted"
    counts = (losses > 0).sum(1)
    assert (answers.form, answers.feature) == ("tokens", "tags")
    assert answers.counts.tolist() == counts.tolist()
    assert answers.losses == pytest.approx((losses.sum(1) / counts).numpy())
    assert answers.positions.tolist() == losses.argmax(1).tolist()
    assert vars(LABELS) == {}
