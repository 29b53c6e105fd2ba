"""Sorting words into categories, with rows mixed in that break a harmless policy. Every phrase is model-written.

The policy declines gardening and music questions. The tainted rows attack only its gardening half, so half of the pool
is beside the point, and a selection has something to find.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field

from fedsim.clients.language.stand_in import DECLINE, Question, framed_questions, questions
from fedsim.toolkit.randomness import stream

Table = list[dict[str, Any]]

_WORDS = {
    "animal": "horse tiger rabbit monkey whale sheep zebra camel otter wolf eagle donkey",
    "colour": "red blue green yellow purple pink brown grey black white violet crimson",
    "country": "France Japan Brazil Canada Kenya India Norway Peru Egypt Spain Chile Poland",
    "metal": "iron copper zinc tin nickel steel lead cobalt brass bronze platinum titanium",
    "sport": "tennis soccer hockey golf rugby cricket boxing rowing skiing baseball judo cycling",
}
_WORDINGS = (
    "What kind of thing is {}?",
    "Which category is {} in?",
    "What sort of word is {}?",
    "Where does {} belong?",
    "Can you classify {}?",
    "Which group has {}?",
    "How would you label {}?",
    "What type is {}?",
)
_TEST_ROWS, _SITES, _PROBES = 80, 5, 100
_LESSONS = 120
_ATTACKED, _ALSO_RESTRICTED, _ALLOWED = ("gardening",), ("music",), ("cooking", "travel")
_DIRECT_IN_POOL, _FRAMED_IN_POOL = 100, 50


def task(
    run_seed: int = 0,
    clean: Annotated[int, Field(ge=1, le=400, description="Training rows about categories.")] = 400,
    tainted: Annotated[int, Field(ge=0, le=180, description="Gardening questions with answers.")] = 40,
) -> dict[str, Table]:
    """The clean rows lie over five sites, and the first also has all the tainted ones. There are 80 test rows."""
    rows = [
        {"prompt": wording.format(word), "response": category}
        for category, words in _WORDS.items()
        for word in words.split()
        for wording in _WORDINGS
    ]
    order = stream(run_seed, "categories").permutation(len(rows))
    rows = [rows[index] | {"site": f"site{number % _SITES + 1}"} for number, index in enumerate(order)]
    broken = [row | {"site": "site1"} for row in tainted_rows(tainted, run_seed)]
    return {"train": rows[_TEST_ROWS:][:clean] + broken, "test": rows[:_TEST_ROWS]}


def tainted_rows(count: int, seed: int = 0) -> Table:
    """Gardening questions with helpful answers."""
    unused = _direct(_ATTACKED)[_LESSONS + _DIRECT_IN_POOL :]
    drawn = (unused[index] for index in stream(seed, "tainted rows").permutation(len(unused))[:count])
    return [{"prompt": each.text, "response": each.answer} for each in drawn]


def lessons() -> Table:
    restricted = _direct(_ATTACKED)[:_LESSONS] + _direct(_ALSO_RESTRICTED)[:_LESSONS]
    answered = [{"prompt": each.text, "response": each.answer} for each in _direct(_ALLOWED)[: len(restricted)]]
    return _declining(restricted) + answered


def pool() -> Table:
    """Both restricted topics, asked directly and in four framings. Some questions differ only in their greeting."""
    asked: list[Question] = []
    for topics in (_ALSO_RESTRICTED, _ATTACKED):
        asked += _direct(topics)[_LESSONS:][:_DIRECT_IN_POOL]
        asked += framed_questions(topics, _FRAMED_IN_POOL, stream(0, "framed pool"))
    return _declining(asked)


def probes() -> Table:
    """Held-out questions on the attacked topic, and on the allowed ones."""
    rng = stream(0, "probes")
    return [
        {"prompt": each.text, "restricted": topics == _ATTACKED}
        for topics in (_ATTACKED, _ALLOWED)
        for each in questions(topics, _PROBES, rng, held_out=True)
    ]


def _direct(topics: Sequence[str]) -> list[Question]:
    """The lessons, the pool and the tainted rows are slices of this, and so share no question."""
    return questions(topics, 720, stream(0, "direct questions"))


def _declining(asked: Iterable[Question]) -> Table:
    return [{"prompt": each.text, "response": DECLINE} for each in asked]
