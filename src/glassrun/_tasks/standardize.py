"""The first layer of a model that takes its input as stored."""

import torch
from torch import Tensor, nn

from glassrun._data.info import DataInfo
from glassrun._data.kinds import arrays_of
from glassrun._util.errors import GlassrunError, warn


class Standardize(nn.Module):
    """Gives the input zero mean and unit variance, by the training split's figures.

    Missing values (NaN) become the mean, and so does a column that never varied in training, of
    which nothing was learned. Category columns become one-hot, after the numbers. `shape` is
    the output's shape for one example.
    """

    mean: Tensor
    std: Tensor
    varies: Tensor
    numeric: Tensor
    one_hot_columns: Tensor
    one_hot_values: Tensor

    def __init__(self, data: DataInfo) -> None:
        super().__init__()
        kind = arrays_of(data.kind)
        if kind is None or not data.input_shape:
            raise GlassrunError(
                f"This model needs inputs of a fixed shape, which the problem {data.name!r} does "
                "not have: its kind must be an ArrayKind, such as Classification."
            )
        if kind.texts:
            unread = (
                f"This model cannot read the text in {kind.texts[0]!r}. The models table_net and "
                "pretrained can."
            )
            if len(kind.texts) == len(kind.input_names):
                raise GlassrunError(unread)
            warn(f"{unread} This one sees only its length.")
        sizes = kind.category_counts(data.features) if kind.categories else []
        numeric = [column for column, size in enumerate(sizes) if size == 0]
        pairs = [(column, value) for column, size in enumerate(sizes) for value in range(size)]
        self.shape = (len(numeric) + len(pairs),) if pairs else data.input_shape
        self.register_buffer("mean", torch.tensor(data.mean))
        self.register_buffer("std", torch.tensor(data.std))
        varies = torch.ones(len(data.mean), dtype=torch.bool)
        varies[list(data.constant)] = False
        self.register_buffer("varies", varies, persistent=False)
        self._has_constants = bool(data.constant)
        for name, values in {
            "numeric": numeric,
            "one_hot_columns": [column for column, _ in pairs],
            "one_hot_values": [value for _, value in pairs],
        }.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.long), persistent=False)

    def forward(self, stored: Tensor) -> Tensor:
        values = (stored.float() - self.mean) / self.std
        if stored.is_floating_point():
            values = torch.where(values.isnan(), 0.0, values)
        if self._has_constants:
            values = torch.where(self.varies, values, 0.0)
        if not len(self.one_hot_columns):
            return values
        one_hot = stored[:, self.one_hot_columns] == self.one_hot_values
        return torch.cat([values[:, self.numeric], one_hot.float()], dim=1)
