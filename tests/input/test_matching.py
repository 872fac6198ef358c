import sys
from contextlib import closing

import pytest
import torch
import toys
import troubled
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, get_worker_info

from glassrun import GlassrunWarning, InputReader, Mixture, debug
from glassrun._core.batch import Batch
from glassrun._data.readers.feeds import feed_for
from glassrun._runs.history import Fork
from glassrun._torch.devices import CPU
from glassrun._torch.distributed.processes import ALONE
from glassrun._training.skips import Skips

WORKERS = 1 if sys.platform == "linux" else 0  # Spawning one takes seconds.
# The last two digits of each value tell the example.
ROWS = [torch.arange(12 + n * 5 % 7) * 100 + n + 1 for n in range(24)]


def padded(items, **options):
    return {"x": pad_sequence(items, True, **options)}


def by_length(items):
    return padded(sorted(items, key=len))


def in_place(items):
    items.sort(key=len, reverse=True)
    return padded(items)


def masked(items):
    x = by_length(items)["x"]
    return {"x": x.masked_fill((torch.rand(x.shape) < 0.2) & (x > 100), 0)}


def numbers_in(batch):
    return (batch["x"].remainder(100).amax(1) - 1).tolist()


def reader(rows, size, collate, workers=0):
    return InputReader(rows, batch_size=size, collate=collate, shuffle=False, workers=workers)


def loader(rows, size, collate, workers=0):
    return DataLoader(rows, size, collate_fn=collate, num_workers=workers)


def batches(data, steps=4):
    with closing(feed_for(data, 5, ALONE, CPU)) as feed:
        return [feed.batch(number + 1) for number in range(steps)]


either = pytest.mark.parametrize("kind", [reader, loader])


@either
@pytest.mark.parametrize(
    "collate",
    [
        padded,
        by_length,
        in_place,
        masked,
        lambda items: padded(items[::-1], padding_side="left"),
        lambda items: padded([items[k] for k in torch.randperm(len(items))]),
        lambda items: by_length(items) | {"noise": torch.rand(len(items)), "name": "text"},
    ],
)
def test_rows_have_their_own_numbers(kind, collate):
    for batch in batches(kind(ROWS, 6, collate)):
        assert batch.examples.tolist() == numbers_in(batch.data)


def test_a_loader_may_drop_rows():
    for batch in batches(loader(ROWS, 6, lambda items: padded([x for x in items if x[0] % 3]))):
        assert batch.rows == 4 and batch.examples.tolist() == numbers_in(batch.data)


@either
def test_rows_that_begin_alike_or_are_the_same_are_numbered(kind):
    rows = [torch.ones(length) for length in (3, 1, 2, 1)]
    assert batches(kind(rows, 4, by_length), 1)[0].examples.tolist() == [1, 3, 2, 0]


@either
@pytest.mark.parametrize("sorts", [False, True])
def test_labels_alone_give_numbers_only_where_the_order_is_kept(kind, sorts):
    def collate(items):
        items = sorted(items, key=len) if sorts else items
        return torch.stack([x[0] % 2 for x in items]), torch.cat(items)

    examples = batches(kind(ROWS, 6, collate), 1)[0].examples
    assert examples is None if sorts else examples.tolist() == list(range(6))


def test_a_step_collates_once_unless_its_numbers_are_asked_for():
    def collate(items):
        sizes.append(len(items))
        return by_length(items)

    for kind in reader, loader:
        sizes, skips = (
            [],
            Skips([Fork(parent="", after=0, skip_examples=[23], skip_steps=[])], ALONE),
        )
        for number, batch in enumerate(batches(kind(ROWS, 6, collate), 3), 1):
            assert skips.apply(number, batch).rows == 6
        assert sizes == [6] * 3


def test_a_mixture_a_transform_and_each_process_see_the_rows_as_they_are():
    def transform(batch, context):
        batch["x"] += 100
        return batch | {"examples": context.examples}

    mixture = Mixture({"a": ROWS[:12], "b": ROWS[12:]})
    data = InputReader(mixture, batch_size=6, collate=by_length, transform=transform)
    with closing(feed_for(data, 5, ALONE, CPU)) as feed:
        for part in feed.per_process(1, feed.batch(1), 2):
            numbers = numbers_in(part.data)
            assert part.examples.tolist() == part.data["examples"].tolist() == numbers
            assert part.data["source"].tolist() == [number // 12 for number in numbers]


def test_numbers_that_are_asked_for_late_leave_the_dataset_in_its_epoch():
    class Shifting(list):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return super().__getitem__(index) + 100 * self.epoch

    (rows := Shifting(ROWS)).epoch = 7
    for batch in batches(loader(rows, 12, by_length)):
        assert batch.examples.tolist() == numbers_in(batch.data) and rows.epoch == 7


class Opened:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return self.rows[index]


def open_rows(worker):
    get_worker_info().dataset.rows = ROWS


@pytest.mark.skipif(not WORKERS, reason="spawning workers takes seconds")
def test_a_dataset_that_works_only_in_a_worker_is_numbered():
    data = DataLoader(Opened(), 6, collate_fn=by_length, num_workers=1, worker_init_fn=open_rows)
    [batch] = batches(data, 1)
    assert batch.examples.tolist() == numbers_in(batch.data)


def test_a_skipped_example_that_cannot_be_found_takes_its_batch_with_it():
    batch = Batch(torch.ones(2), 2, 2, torch.arange(2).numpy(), order=lambda: None)
    with pytest.warns(GlassrunWarning, match="could not be told"):
        assert (
            Skips([Fork(parent="", after=0, skip_examples=[1], skip_steps=[])], ALONE)
            .apply(1, batch)
            .skipped
        )


def sorted_points(items):
    items = sorted(items, key=lambda item: len(item[0]))
    x, y = zip(*items, strict=True)
    return {"x": pad_sequence(x, True)[:, :4], "y": torch.tensor(y)}


@pytest.mark.parametrize(("kind", "workers"), [(reader, 0), (loader, WORKERS)])
def test_the_tools_find_and_skip_a_bad_example_under_a_sort(tmp_path, kind, workers):
    points = troubled.spoiled_points(640, [500])
    rows = [
        (torch.cat([torch.tensor(x), torch.ones(n * 3 % 5)]), int(y))
        for n, (x, y) in enumerate(zip(*points.values(), strict=True))
    ]
    trainer = troubled.trainer(
        tmp_path / "a", data=kind(rows, 16, sorted_points, workers), steps=40
    )
    trainer.run()
    found, moment = debug.explain(trainer), debug.rewind(trainer, 32)
    assert (found.step, found.cause, found.examples) == (32, "data", [500])
    assert moment.examples != sorted(moment.examples)
    toys.assert_identical(moment.batch["x"].numpy(), points["x"][moment.examples])
    assert debug.suspects(trainer).examples[0] == 500
    step = next(debug.fork(trainer, tmp_path / "b", step=31, skip_examples=[500]).iterate())
    assert step.examples.tolist() == [one for one in moment.examples if one != 500]
    assert step.batch["x"].max() < 300
