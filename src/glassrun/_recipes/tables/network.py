"""Several networks that share most of their weights, over embeddings of a table's columns.

After TabM (Gorishniy, Kotelnikov and Babenko, 2025), in its smallest form.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassrun import ArrayKind, DataInfo, GlassrunError
from glassrun._recipes.tables.columns import Categories, Numbers
from glassrun._recipes.tables.hashing import BUCKETS, ngram_ids
from glassrun._recipes.tables.linear import Linear, Terms
from glassrun._recipes.tables.ngrams import Bag

_MOST_EMBEDDED = 768
_TEXT_WIDTH = 64
_FARTHEST = 10  # deviations


class SharedDropout(nn.Dropout):
    """One mask for all the members. On a CPU, a mask for each would take a quarter of the step."""

    def forward(self, values: Tensor) -> Tensor:
        return values * super().forward(torch.ones_like(values[0])) if self.training else values


class TableNet(nn.Module):
    """From stored inputs to the members' mean logits, or to values in the label's own units.

    `features` is the width of a further input, such as a pretrained model's reading of the text.
    A model of pictures has only that.
    """

    numeric: Tensor
    categorical: Tensor
    label_mean: Tensor
    label_std: Tensor

    def __init__(self, data: DataInfo, hparams: Any, features: int = 0) -> None:
        super().__init__()
        kind: Any = data.kind
        shape = kind.output_shape(data.features) if kind else None
        if shape is None or not (len(data.input_shape) == 1 or features):
            raise GlassrunError(
                "This model needs a row of columns, and a class or a number to predict. The "
                f"problem {data.name!r} is of the kind {type(kind).__name__}, with inputs of shape "
                f"{list(data.input_shape)}."
            )
        self.shape, self.members = shape, hparams.members
        counts = kind.category_counts(data.features) if len(data.input_shape) == 1 else []
        numeric = [at for at, count in enumerate(counts) if not count]
        categorical = [at for at, count in enumerate(counts) if count]
        width = max(1, min(hparams.embedding_size, _MOST_EMBEDDED // max(1, len(counts))))
        # More rows can place more bends, and a very wide table cannot afford them.
        bins = hparams.bins or max(
            4, min(data.sizes["train"] // 100, 128, 8192 // max(1, len(numeric)))
        )
        self.numbers = Numbers(len(numeric), bins, width) if numeric else None
        self.categories = Categories([*filter(None, counts)], width) if categorical else None
        self.bag = Bag(_TEXT_WIDTH, alone=len(counts) == len(kind.texts)) if kind.texts else None
        sizes = [width] * len(counts) + [_TEXT_WIDTH] * bool(kind.texts) + [1] * features

        # Each member sees each column through a random factor of its own.
        factors = torch.randn(self.members, len(sizes)).repeat_interleave(torch.tensor(sizes), 1)
        self.factors = nn.Parameter(factors)
        self.layers, inputs = nn.Sequential(), sum(sizes)
        for size in hparams.hidden_sizes:
            self.layers.extend([nn.Linear(inputs, size), nn.ReLU(), SharedDropout(hparams.dropout)])
            inputs = size
        heads = torch.empty(self.members, inputs, math.prod(shape)).uniform_(-1, 1)
        self.heads = nn.Parameter(heads * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(math.prod(shape)))
        # An encoder's reading says more to a linear model than the pieces of the text do.
        self._bag_is_linear = bool(kind.texts) and not features
        ids = sum(count + 1 for count in counts if count) + BUCKETS * self._bag_is_linear
        linear = Linear(2 * len(numeric) + features, max(1, ids), math.prod(shape))
        self.linear = linear if hparams.linear_share else None
        for name, columns in (("numeric", numeric), ("categorical", categorical)):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.long), persistent=False)
        self.register_buffer("label_mean", torch.tensor(data.label_mean or (0.0,)))
        self.register_buffer("label_std", torch.tensor(data.label_std or (1.0,)))

    @torch.no_grad()
    def fit(self, kind: ArrayKind, batches: Iterable[Mapping[str, Any]]) -> None:
        """Take quantiles and counts from some batches of stored training features."""
        parts, documents = [], np.zeros(BUCKETS, np.int64)
        for batch in batches:
            parts.append(kind.model_input(dict(batch)))
            if self.bag is not None:
                documents += np.bincount(ngram_ids(batch, kind.texts).ravel(), minlength=BUCKETS)
        sample = np.concatenate(parts)
        if self.numbers is not None:
            self.numbers.fit(sample[:, self.numeric.tolist()].astype(np.float32))
        if self.categories is not None:
            self.categories.fit(sample[:, self.categorical.tolist()])
        if self.bag is not None:
            self.bag.fit(documents, len(sample))

    def terms(
        self, inputs: Tensor, ngrams: Tensor | None = None, features: Tensor | None = None
    ) -> Terms:
        """What the linear part reads."""
        nothing = torch.zeros(inputs.shape[0], 1, device=inputs.device)
        dense, ids, weights = [] if features is None else [features], [nothing.long()], [nothing]
        if self.numbers is not None:
            numbers = inputs[:, self.numeric].float()
            standard = self.numbers.standard(
                torch.where(numbers.isnan(), self.numbers.mean, numbers)
            )
            dense += [standard.clamp(-_FARTHEST, _FARTHEST), numbers.isnan().float()]
        if self.categories is not None:
            ids.append(self.categories.ids(inputs[:, self.categorical]))
            weights.append(torch.ones_like(ids[-1], dtype=torch.float32))
        if self.bag is not None and ngrams is not None and self._bag_is_linear:
            ids.append(ngrams + (0 if self.categories is None else len(self.categories.rows)))
            weights.append(nn.functional.normalize(self.bag.rarity[ngrams], dim=1))
        return Terms(
            torch.cat(dense or [nothing[:, :0]], 1), torch.cat(ids, 1), torch.cat(weights, 1)
        )

    def in_units(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(-1, *self.shape) * self.label_std + self.label_mean

    def forward(
        self,
        inputs: Tensor,
        ngrams: Tensor | None = None,
        features: Tensor | None = None,
        *,
        each: bool = False,
    ) -> Tensor:
        """With `each`, every member's own answer, member after member: `[members * batch, ...]`."""
        parts = []
        if self.numbers is not None:
            parts.append(self.numbers(inputs[:, self.numeric].float()).flatten(1))
        if self.categories is not None:
            parts.append(self.categories(inputs[:, self.categorical]).flatten(1))
        if self.bag is not None:
            parts.append(self.bag(ngrams))
        joined = torch.cat(parts if features is None else [*parts, features], 1)
        outputs = (self.layers(joined * self.factors[:, None]) @ self.heads).float() + self.bias
        outputs = outputs if each else outputs.mean(0)
        if self.linear is not None:
            linear, share = self.linear(self.terms(inputs, ngrams, features)), self.linear.share
            # The members learn the whole answer, unless a warm start has left them only the rest.
            outputs = outputs + linear * (share == 0) if each else outputs * (1 - share) + linear
        return self.in_units(outputs)
