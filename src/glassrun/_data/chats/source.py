"""Stored chats as a source of batches, laid out as those of other text are."""

import numpy as np

from glassrun._data.chats.kind import Chats, stored_chat
from glassrun._data.kinds import Batch
from glassrun._data.split_records import problem_column
from glassrun._data.text.sources import IGNORED
from glassrun._util.order import Indices
from glassrun.records import Records


class Answers:
    """A row for each example. Only the tokens of answers are `targets`.

    The `question` and its `line` in the source are there for whoever looks at an example.
    """

    def __init__(self, records: Records, kind: Chats) -> None:
        self.records, self.start_id = records, kind.start_id
        self.features = {"tokens": records.features["tokens"]}
        self.lengths, self.locate = records.lengths, records.locate
        self.read_ahead = records.read_ahead

    def __len__(self) -> int:
        return len(self.records)

    def batch(self, indices: Indices) -> Batch:
        stored = self.records.batch(indices)
        ids, trained = stored["tokens"], stored["trained"].astype(bool)
        about = {"line": stored["line"], **problem_column(self.records, indices)}
        if self.start_id is not None:
            return _with_source(ids, trained, self.start_id) | about
        questions = [stored_chat(one).messages[-2]["content"] for one in stored["chat"].tolist()]
        targets = np.where(trained, ids, IGNORED)[:, 1:]
        question = np.array(questions, object)
        return {"question": question, "tokens": ids[:, :-1].copy(), "targets": targets} | about


def _with_source(ids: Indices, trained: np.ndarray, start_id: int) -> Batch:
    sources, answers = trained.argmax(1), trained.sum(1)
    targets = np.full((len(ids), answers.max()), IGNORED)
    targets[np.arange(answers.max()) < answers[:, None]] = ids[trained]
    tokens = np.roll(targets, 1, axis=1).clip(0)
    tokens[:, 0] = start_id
    inputs = np.where(trained, 0, ids)[:, : sources.max()].copy()
    return {"inputs": inputs, "inputs_length": sources, "tokens": tokens, "targets": targets}
