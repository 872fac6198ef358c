"""Which examples make up the batch of any step."""

from collections.abc import Iterator

import numpy as np

from glassrun._util.errors import GlassrunError, warn
from glassrun._util.order import ExampleOrder, Indices, derive_seed, permute

_POSITIONS_AT_ONCE = 16384


class FixedBatches:
    """Batches of one size, cut from the endless stream of epochs."""

    def __init__(self, order: ExampleOrder, batch_size: int) -> None:
        self.order, self.size, self.batch_size = order, order.size, batch_size
        self.steps_per_epoch: float = order.size / batch_size
        self._steps_at_once = max(1, _POSITIONS_AT_ONCE // batch_size)
        self._worked_out: tuple[int, Indices, Indices] | None = None

    def at(self, step: int) -> tuple[Indices, Indices]:
        """The example numbers and epochs of a zero-based step's rows."""
        # Working out many steps at once spreads the fixed cost of NumPy's calls.
        stretch, row = divmod(step, self._steps_at_once)
        known = self._worked_out
        if known is None or known[0] != stretch:
            count = self._steps_at_once * self.batch_size
            examples, epochs = self.order.at(np.arange(stretch * count, (stretch + 1) * count))
            shape = (-1, self.batch_size)
            known = self._worked_out = (stretch, examples.reshape(shape), epochs.reshape(shape))
        return known[1][row], known[2][row]


class TokenBatches:
    """Batches of at most `batch_tokens` padded tokens, each of examples of similar length.

    Every bucket of lengths fills a fixed number of an epoch's slots. The slots are permuted, and
    so are the examples within a bucket.
    """

    def __init__(
        self,
        order: ExampleOrder,
        lengths: Indices,
        batch_tokens: int,
        max_length: int | None,
        name: str | None = None,
    ) -> None:
        self.order = order
        kept = np.flatnonzero(lengths <= (max_length or lengths.max()))
        if len(kept) == 0:
            raise GlassrunError(f"Every example is longer than max_length={max_length}. Raise it.")
        if len(kept) < len(lengths):
            where = f" in {name!r}" if name else ""
            warn(
                f"{len(lengths) - len(kept)} of {len(lengths)} examples{where} are longer than "
                f"max_length={max_length} and are left out of training. Evaluation keeps them."
            )
        self.size, self.buckets = len(kept), _buckets(kept, lengths, batch_tokens)
        self.first_slots = np.cumsum([0, *(slots for _, slots in self.buckets)])
        self.steps_per_epoch: float = int(self.first_slots[-1])

    def at(self, step: int) -> tuple[Indices, Indices]:
        slots = int(self.steps_per_epoch)
        epoch, slot = divmod(step, slots)
        if self.order.shuffle:
            slot = int(permute(derive_seed("slots", self.order.seed, epoch), slots, slot)[0])
        bucket = int(np.searchsorted(self.first_slots, slot, side="right")) - 1
        members, parts = self.buckets[bucket]
        part = slot - int(self.first_slots[bucket])
        offsets = np.arange(part * len(members) // parts, (part + 1) * len(members) // parts)
        if self.order.shuffle:
            key = derive_seed("bucket", self.order.seed, epoch, bucket)
            offsets = permute(key, len(members), offsets)
        return members[offsets], np.full(len(offsets), epoch)


def once_by_rows(spans: list[slice], batch_size: int) -> Iterator[Indices]:
    """No batch holds examples of two spans."""
    for span in spans:
        for start in range(span.start, span.stop, batch_size):
            yield np.arange(start, min(span.stop, start + batch_size))


def once_by_tokens(spans: list[slice], lengths: Indices, batch_tokens: int) -> Iterator[Indices]:
    """In a mixed order, so that a partial evaluation does not see only short examples."""
    batches = [
        batch
        for span in spans
        for members, parts in _buckets(np.arange(span.start, span.stop), lengths, batch_tokens)
        for batch in np.array_split(members, parts)
    ]
    return (batches[index] for index in permute(0, len(batches), np.arange(len(batches))))


def _buckets(examples: Indices, lengths: Indices, batch_tokens: int) -> list[tuple[Indices, int]]:
    """Each bucket's examples, and the number of batches that they fill."""
    edges = [8]
    while edges[-1] < lengths[examples].max():
        edges.append(max(edges[-1] + 1, edges[-1] * 11 // 10))
    bucket_of = np.searchsorted(edges, lengths[examples])
    buckets = []
    for bucket in np.unique(bucket_of):
        members = examples[bucket_of == bucket]
        rows = max(1, batch_tokens // max(1, int(lengths[members].max())))
        buckets.append((members, -(-len(members) // rows)))
    return buckets
