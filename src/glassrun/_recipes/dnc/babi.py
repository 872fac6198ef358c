"""The 20 bAbI tasks (Weston et al., 2015), in English, with 10,000 training questions each."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from glassrun import (
    Feature,
    GlassrunError,
    Problem,
    Vocabulary,
    download,
    read_archive,
    read_lines,
    register_problem,
)
from glassrun._recipes.dnc.stories import (
    NAMES_FILE,
    StoryQuestions,
    as_features,
    padded,
    words_of,
)

URL = "https://s3.amazonaws.com/text-datasets/babi_tasks_1-20_v1-2.tar.gz"
CHECKSUM = "sha256:84f5296ab9a1ad0dc9464e08c491d65cd08830fca3acae9ab86f75e0fb81573c"

_TASKS = range(1, 21)
_FILE = re.compile(r"qa(\d+)_.*(train|test)\.txt")
_LINE = re.compile(r"\s*(\d{1,9}) +([^\t]*)(?:\t([^\t]*)(?:\t[\d\s]*)?)?")
# Exchanging words of one group throughout a story and its answers gives another true story.
_NAMES = (
    "mary sandra julie",
    "john daniel bill fred jeff",
    "gertrude winona emily jessica",
    "lily bernhard brian julius greg",
    "bathroom bedroom garden hallway kitchen office cinema park school",
    "apple football milk",
    "frog lion rhino swan",
    "gray green white yellow red blue pink",
    "rectangle sphere square",
    "chest container suitcase",
)
_MOTIVATIONS = 20  # Here a name does matter: the hungry go to the kitchen.


class Line(NamedTuple):
    words: str
    answer: str  # empty unless the line is a question


Story = list[Line]


@register_problem("babi")
@dataclass(kw_only=True)
class Babi(Problem):
    """The bAbI tasks: short stories, and questions that each take one kind of reasoning."""

    source: Path | None = None
    """The archive, or a folder that it was unpacked into. Default: download it."""
    tasks: tuple[int, ...] | str = ()
    """Some of the tasks, as in 1,2,19. Default: all 20."""
    tmp_dir: Path | None = None
    """Where the archive is downloaded to."""
    encoding: str | None = field(default=None, metadata={"added": True})
    """The text encoding, such as cp1251. Default: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    splits = ("train", "eval", "test")

    def _chosen_tasks(self) -> tuple[int, ...]:
        given = self.tasks.split(",") if isinstance(self.tasks, str) else self.tasks
        names = [str(task).strip() for task in given or _TASKS]
        if unknown := [name for name in names if name not in map(str, _TASKS)]:
            raise GlassrunError(f"--tasks are numbered from 1 to 20, so {unknown[0]!r} is none.")
        return tuple(sorted(set(map(int, names))))

    def prepare(self, assets: Path) -> None:
        tasks = self._chosen_tasks()
        folder = self.tmp_dir or Path.home() / ".cache" / "glassrun" / "babi"
        source = Path(self.source or download(URL, folder, checksum=CHECKSUM))
        self._stories = _read_tasks(source, tasks, self.encoding)
        for task in tasks:
            stories = self._stories["train", task]
            if len(stories) < 2:
                raise GlassrunError(
                    f"Task {task} has one training story in {source}, so none can be held out."
                )
            kept = len(stories) - max(1, len(stories) // 10)
            self._stories["train", task], self._stories["eval", task] = (
                stories[:kept],
                stories[kept:],
            )

        def distinct_lines(keys: Iterable[tuple[str, int]]) -> set[Line]:
            return {line for key in keys for story in self._stories[key] for line in story}

        seen = {
            task: set(" ".join(map(" ".join, distinct_lines([("train", task)]))).split())
            for task in tasks
        }
        self._vocabulary = Vocabulary.build(set().union(*seen.values()), unit="words")
        self._vocabulary.save(assets)
        names = {
            task: [sorted(seen[task] & set(group.split())) for group in _NAMES]
            for task in tasks
            if task != _MOTIVATIONS
        }
        (assets / NAMES_FILE).write_text(json.dumps(names))

        lines = distinct_lines(self._stories)
        self._widths = [max(len(line[part].split()) for line in lines) for part in (0, 1)]
        self.kind = StoryQuestions(tasks)
        self.features = {
            "facts": Feature("int64", (None, self._widths[0])),
            "questions": Feature("int64", (None, self._widths[0])),
            "times": Feature("int64", (None,)),
            "answers": Feature("int64", (None, self._widths[1])),
            "task": Feature("int64"),
        }

    def generate(self, split: str) -> Iterator[dict[str, Any]]:
        encode = functools.cache(self._vocabulary.encode)
        for (own_split, task), stories in sorted(self._stories.items()):
            for story in stories if own_split == split else ():
                sentences = [encode(line.words) for line in story]
                asks = [bool(line.answer) for line in story]
                answers = [encode(line.answer) for line in story if line.answer]
                yield {
                    **as_features(sentences, asks, self._widths[0]),
                    "answers": padded(answers, self._widths[1]),
                    "task": task,
                }


def _read_tasks(
    source: Path, tasks: tuple[int, ...], encoding: str | None
) -> dict[tuple[str, int], list[Story]]:
    """The archive also has smaller, Hindi and shuffled sets, in folders beside `en-10k`."""
    stories = {}
    for name, file in read_archive(source):
        path = PurePosixPath(name)
        match = _FILE.fullmatch(path.name)
        if match and int(match[1]) in tasks and path.parent.name in ("en-10k", ""):
            lines = read_lines(file, encoding=encoding)
            stories[match[2], int(match[1])] = _parse(lines, source / name)
    for task in tasks:
        for split in ("train", "test"):
            if (split, task) not in stories:
                raise GlassrunError(
                    f"{source} has no file en-10k/qa{task}_*_{split}.txt. Name the published "
                    "archive or its folder, or choose the tasks that are there with --tasks."
                )
    return stories


def _parse(lines: Iterable[str], path: Path) -> list[Story]:
    """The numbers of an answer's supporting facts are dropped here, so no model can use them."""
    stories: dict[int, Story] = {}
    story: Story = []
    normal = functools.cache(lambda text: " ".join(words_of(text)))

    def malformed(place: int, fault: str) -> GlassrunError:
        return GlassrunError(f"{path}, line {place}: {fault}.")

    for place, text in enumerate(lines, 1):
        if not text.strip():
            continue
        match = _LINE.fullmatch(text.rstrip())
        if not match or not normal(match[2]):
            raise malformed(
                place,
                "expected a number and a sentence, and after a question a tab, its answer, a tab "
                f"and the numbers of its facts, but found {text!r:.80}",
            )
        if int(match[1]) == 1:
            story = stories[place] = []
        elif int(match[1]) != len(story) + 1:
            wanted = f"{len(story) + 1}, or 1 to begin a story" if story else "1"
            raise malformed(place, f"expected the number {wanted}, but found {match[1]}")
        line = Line(normal(match[2]), normal(match[3] or ""))
        if "?" in match[2] and not line.answer:
            raise malformed(place, f"the question {match[2]!r:.80} has no answer after a tab")
        if line.answer and "?" not in match[2]:
            raise malformed(place, f"{match[2]!r:.80} has an answer, but no question mark")
        story.append(line)
    for place, story in stories.items():
        if len({bool(line.answer) for line in story}) < 2:
            raise malformed(place, "the story that begins here needs both facts and a question")
    if not stories:
        raise GlassrunError(f"{path} holds no story.")
    return list(stories.values())
