"""Small tasks of our own, in the files and the format of bAbI."""

import random

PEOPLE, ROOMS = ["John", "Daniel", "Fred"], ["garden", "office", "park"]


def whereabouts(rng):
    """Two questions, each about someone's latest room."""
    rooms = {}
    for _ in range(2):
        for _ in range(rng.randint(1, 3)):
            person = rng.choice(PEOPLE)
            rooms[person] = rng.choice(ROOMS)
            yield f"{person} strolled into the {rooms[person]}."
        person = rng.choice(sorted(rooms))
        yield f"Which room has {person}? \t{rooms[person]}\t1"


def route(rng):
    """An answer of two words, whose order matters."""
    first, second = rng.sample(ROOMS, 2)
    yield f"The tour starts in the {first}."
    yield f"It ends in the {second}."
    yield f"What is the route?\t{first},{second}\t1 2"


def write(folder, stories=40):
    """Tasks 1 and 19, under `folder`."""
    rng, files = random.Random(0), folder / "tasks" / "en-10k"
    files.mkdir(parents=True)
    for task, story in ((1, whereabouts), (19, route)):
        for split, count in (("train", stories), ("test", 30)):
            lines = [f"{n} {line}\n" for _ in range(count) for n, line in enumerate(story(rng), 1)]
            (files / f"qa{task}_{story.__name__}_{split}.txt").write_text("".join(lines))
    return folder
