import pytest
import torch
import toys
from torch import nn

import glassrun


def test_class_weights_follow_the_batch_and_add_no_wait(tmp_path, device, waits_in):
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))
    loss = glassrun.supervised(criterion, metrics=["accuracy"])
    assert len(waits := waits_in(toys.trainer(tmp_path, loss=loss, device=device), 4)) == 4, waits
    model, evaluator = glassrun.Run(tmp_path).load(toys.plain_net), toys.evaluator(loss=loss)
    assert evaluator.run(model) == pytest.approx(evaluator.run(model.to(device)), rel=1e-4)
