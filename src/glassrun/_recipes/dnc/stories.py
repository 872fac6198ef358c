"""Stories with questions: the kind, and the one way in which their text is cut into words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from glassrun import Kind

NAMES_FILE = "names.json"
"""An optional asset: for each task, the groups of words that may stand in for one another."""


@dataclass(frozen=True)
class StoryQuestions(Kind):
    """Read a story in order, and answer each question in it from what came before.

    The features `facts`, `questions` and `answers` are each `[sentences, words]`, as ids of the
    `Vocabulary` in the problem's assets, padded with 0. `times` counts the facts before each
    question, and `task` is one of `tasks`.
    """

    tasks: tuple[int, ...]

    def feature_names(self) -> tuple[str, ...]:
        return ("facts", "questions", "times", "answers", "task")


def words_of(text: str) -> list[str]:
    """In lower case, and without punctuation."""
    return re.findall(r"\w+", text.lower())


def as_features(
    sentences: Sequence[Sequence[int]], are_questions: Sequence[bool], width: int
) -> dict[str, NDArray[Any]]:
    """What a model is given of a story."""
    words, asks = padded(sentences, width), np.array(are_questions)
    return {"facts": words[~asks], "questions": words[asks], "times": (~asks).cumsum()[asks]}


def padded(rows: Sequence[Sequence[int]], width: int) -> NDArray[np.int64]:
    return np.array([[*row, *[0] * (width - len(row))] for row in rows], np.int64)
