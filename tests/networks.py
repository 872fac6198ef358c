"""Tiny text models with random weights, and a few lines for them."""

import torch
from torch import nn

from glassrun import Vocabulary
from glassrun._recipes.text.layers import Stack
from glassrun._recipes.text.networks import LSTMLM, AttentionLM, Transformer

EOS = 1
WORDS = Vocabulary(["<pad>", "<EOS>", "<unk>", *"abcdefgh"])
LINES = ["a b c d e", "", "h", "g g a", "c a b b a g e", "  ", "f e"]


def network(name, size=11, context=None):
    torch.manual_seed(0)
    shape, options = (2, 16, 32, 2, 0.1), {"dropout": 0.1, "context": context}
    if name == "attention":
        model = AttentionLM(size, Stack(*shape), **options)
    elif name == "lstm":
        model = LSTMLM(size, nn.LSTM(16, 16, 2, batch_first=True), **options)
    else:
        model = Transformer(size, Stack(*shape), Stack(*shape, reads_source=True), **options)
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.normal_(weight, std=0.4)
    return model.eval()
